"""What any program needs of its operating system. Nothing here knows of GPUs."""
