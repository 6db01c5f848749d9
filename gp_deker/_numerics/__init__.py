"""The numerical tools under every kernel: Gaussian pairs, angles between rows, and a scalar fixed-point solver."""
