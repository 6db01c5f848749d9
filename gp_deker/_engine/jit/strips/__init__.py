"""The loops of a network without positions. A vector holds one entry for each of several columns of the matrix."""
