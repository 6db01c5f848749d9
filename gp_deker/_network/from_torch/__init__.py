"""Reading a user's torch module into a description."""
