"""Who has held and used the machine's GPUs: the ledger, its queries and the metrics."""
