"""What became of one user's holds and jobs: reports, the history, and following one by name."""
