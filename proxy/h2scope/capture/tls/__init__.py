"""TLS in a capture, opened with the secrets of a key log."""
