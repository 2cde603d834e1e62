"""What the processes on one machine share: sockets, claims and the queue."""
