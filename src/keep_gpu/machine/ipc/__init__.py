"""How processes on one machine talk: one line of JSON each way, over abstract Unix sockets."""
