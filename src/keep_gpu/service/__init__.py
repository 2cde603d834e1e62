"""A hold as a systemd service."""
