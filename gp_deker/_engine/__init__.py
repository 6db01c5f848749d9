"""How a kernel matrix is computed: in tiles, eagerly or compiled, stored or not, on one process or several."""
