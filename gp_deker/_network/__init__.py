"""One description of a network, whatever it came from, with a class for each operation."""
