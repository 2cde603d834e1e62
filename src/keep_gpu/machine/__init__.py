"""What the processes on one machine share: sockets, claims, the queue, and who has what."""
