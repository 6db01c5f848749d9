"""Turning elementwise torch formulas, and their pullbacks, into vector loops for this processor.

``Recursion.solve_rows`` and ``Recursion.values`` leave all their arithmetic to a runner. ``loops.py`` calls them once
with a ``Recorder``, which computes nothing and notes an instruction for each stage. ``tracer.py`` runs each stage and
its autograd pullback on one entry, so the formulas and their gradients are torch's own. A new torch operation is a
line in ``operations.py``. ``blocks/`` does the same for a network with positions, and the same driver runs both.

The words:

- A *strip* is up to 512 bytes' worth of neighbouring columns. One thread passes every row over it.
- A *slot* is a thread's room for one number in each column of a strip, or for one number of the row.
- A *routine* is machine code that reads and writes slots. Equal layers call the same one, so depth adds no code.
- A *deferred* entry is left to the eager path: a close pair of rows, or an unconverged solve.
"""
