"""What happened: one's own history, and the machine's ledger and its metrics."""
