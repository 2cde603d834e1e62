"""Who may take which GPU, and when."""
