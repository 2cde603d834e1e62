"""A lab's machines, through the user's own `ssh` and the keep-gpu that each has installed."""
