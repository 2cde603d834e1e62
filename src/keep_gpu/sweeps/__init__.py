"""Jobs that wait as files in the spool: submit them, start them in turn, and run them again."""
