"""A finite module's Jacobians in its parameters, for tangent kernels and the Laplace approximation.

A linear or convolution layer's gradient is a sum over positions of its inputs times the derivative in its result.
``calls.py`` *taps* such a layer: it notes the inputs, and adds a zero to the result to differentiate in.
``factors.py`` keeps the two apart where that makes products cheaper. One ``Differentiator`` tries the three ways of
``ways.py`` to run a module, and each falls back on the next.
"""
