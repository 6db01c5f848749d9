"""What is computed: each kernel as a sequence of typed layers. Nothing here knows how the engine runs them."""
