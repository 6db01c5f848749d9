"""What is computed: geometry, layer steps and the scalar fixed-point solver, in torch alone."""
