"""One file for each family of faults. A new fault is a class in one of them."""
