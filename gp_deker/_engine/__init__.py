"""How a kernel matrix is computed: in tiles, eagerly or compiled, stored or not, on one process or several.

1. ``kernels/_base.py`` checks the inputs, and asks the kernel for its ``Recursion``: an input layer and a tuple of
   layers. For a network, ``_recursions/lowering.py`` makes that once from its ``Description``.
2. ``Recursion.rows`` passes a ``RowState`` through the layers, under ordinary autograd. Each leaves its row terms.
3. ``dense.py`` cuts the matrix into tiles, or ``matrix_free.py`` does for each product.
4. For each tile, ``Recursion.entries`` finds the angles between the rows, and passes a ``PairState`` through the same
   layers. Each layer's rule goes to the runner as a stage.

Whatever depends on values, such as finding close rows or testing convergence, stays between the stages. That is the
eager path. ``jit/`` replaces steps 2 to 4 with one pass each for the rows and the entries.

The words:

- A *versine* is 1 - cos θ, for the correlation cos θ of two rows. Unlike a cosine, it keeps a small angle's digits.
- A *record* is a tensor, ``None``, or a tuple of records. The engine flattens them, and a recursion never does.
- *Row terms* are the record of ``... x n x k`` tensors that a layer computes once for a row, and reads for each pair.
- A *tile* is a block of the matrix that is small enough for the cache.
- A *stage* is a pure, broadcasting function of a state and both sides' row terms, with no branch on tensor values.
- A *runner* applies stages: eagerly, compiled, or by noting them for a loop.
- *Tied* rows have the correlation 1 in every layer: equal ones, and positive multiples under a ReLU with no bias.
- A *shift* is still to be added to every unit. Pair states leave it out until weights or an activation read them.
- The *tangent* is the neural tangent kernel.
"""
