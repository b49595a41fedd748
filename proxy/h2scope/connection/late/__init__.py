"""Following a connection of which the start, or some later bytes, were not seen. Only a capture needs this."""
