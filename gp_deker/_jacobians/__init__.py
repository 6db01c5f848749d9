"""A finite module's Jacobians in its parameters, for tangent kernels and the Laplace approximation."""
