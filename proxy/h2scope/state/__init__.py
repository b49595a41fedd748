"""What the proxy knows. The core writes it, and the outputs read it. Diagnosis reads only `observations`."""
