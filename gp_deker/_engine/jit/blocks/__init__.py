"""A schedule of blocks of positions, run as generated loops. A vector holds one entry for each of several row pairs."""
