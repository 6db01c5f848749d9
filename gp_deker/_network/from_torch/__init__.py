"""Reading a user's torch module into a description.

1. ``reader.py`` runs a copy of the module on stand-ins, whose elements are the numbers of a layer's units. A reshape
   or a slice acts on those numbers, so it needs no rule of its own. ``RULES`` in ``dispatch.py`` has the rule for each
   other layer. A call on the inputs that has none goes on a tape, and becomes the preprocessing. A stand-in also
   carries real values for two rows, which ``probe.py`` compares with a real run.
2. The result is a ``Description``, as ``NNGPKernel(depth=3)`` has too. ``_recursions/expansion.py`` turns its
   concatenations into sums, and says where each shift is taken in. One without positions, whose activations all
   follow its first weights, then becomes the usual ``Recursion``.
3. Any other becomes a ``SpatialRecursion`` of three kinds of node: products of pixels, linear maps of the positions,
   and chains of the layers that a fully connected network has.
4. ``_recursions/positions/schedule.py`` finds the pairs of positions that are needed, and cuts them into blocks.
   ``eager.py`` beside it follows that schedule in torch, and ``_engine/jit/blocks/`` turns it into instructions.
"""
