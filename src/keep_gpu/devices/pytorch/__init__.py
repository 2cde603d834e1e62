"""The torch engine, which serves either vendor."""
