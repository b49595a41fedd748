"""How a live connection is edited for a fault, without harming the rest of it."""
