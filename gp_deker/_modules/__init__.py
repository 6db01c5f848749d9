"""From a user's torch module to a description of its layers, and from that to a recursion."""
