"""What is kept in a user's state folder: jobs, the spool, the history and reports."""
