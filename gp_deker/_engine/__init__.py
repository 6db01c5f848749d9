"""How a kernel matrix is computed. The engine knows a recursion only through its interface."""
