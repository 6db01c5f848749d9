"""The two kernels of an infinitely wide network."""

from ._network import NetworkKernel


class NNGPKernel(NetworkKernel):
    r"""The covariance of a randomly initialised, infinitely wide network: its neural network Gaussian process.

    Neal (1996) found the limit for one hidden layer, and this is the recursion as in Lee et al. With inputs divided by
    the lengthscale, D features, and :math:`(u, v) \sim N(0, K)`:

    .. math::

        K_1 &= w\,x \cdot x'/D + b \\
        K_{l+1} &= a^2 K_l + w\,E[\phi(u)\phi(v)] + b + g\,x \cdot x'/D

    :param depth: The number of hidden layers. 0 is a linear model, and ``math.inf`` solves for the fixed point.
    :param activation: φ: ``"relu"``, ``"leaky_relu"``, ``"abs"``, ``"identity"``, ``"erf"``, ``"gelu"``, ``"sin"``,
        ``"tanh"``, ``"sigmoid"``, an object from :mod:`gp_deker.activations`, or an elementwise torch function.
        A function that equals one of the named ones gets its closed form.
    :param residual: a, the fixed weight of a skip connection around each layer.
    :param weight_variance: The start of w. By default the network starts at the edge of chaos for its depth.
    :param bias_variance: The start of b. 0 removes the bias.
    :param input_variance: The start of g, which feeds the input to every layer. Absent by default at finite depth.
    :param lengthscale: The start of the lengthscale, by default 1.
    :param origin: The start of a point that is subtracted from the inputs, such as ``x.mean(0)``. Absent by default.
    :param constant_variance: Whether to lift the scaled inputs to a sphere, so that the prior variance is constant.
    :param ard_num_dims: The number of features, to give each a lengthscale of its own.
    :param batch_shape: The shape of a batch of kernels with separate hyperparameters.
    :param active_dims: The columns to use.
    :param evaluation: ``"auto"``, ``"eager"`` or ``"compiled"``.
    :param matrix_free: Whether to recompute the matrix for every product and never store it. ``None`` goes by size.
    :param priors_and_constraints: ``<name>_prior`` and ``<name>_constraint`` for any learnable name.

    Example::

        kernel = NNGPKernel(depth=3, ard_num_dims=3)
        gram = kernel(x_train).to_dense()
        model = Model(kernel).double()
    """

    _name, _train = "NNGP", None


class NTKernel(NetworkKernel):
    r"""The neural tangent kernel of the network that :class:`NNGPKernel` describes. It takes the same arguments.

    The recursion is from Jacot et al. (2018).

    .. math::

        \Theta_1 &= K_1 \\
        \Theta_{l+1} &= K_{l+1} - a^2 K_l + (a^2 + w\,E[\phi'(u)\phi'(v)])\,\Theta_l

    A GP with this covariance is not a trained network's distribution; :class:`~gp_deker.GradientFlow` gives that.

    Example::

        model = Model(NTKernel(depth=3, activation="gelu")).double()
    """

    _name, _train = "NTK", "all"
