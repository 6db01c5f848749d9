from functools import partial

import numpy as np

from gp_deker import NNGPKernel
from gp_deker.estimators import InfiniteWidthRegressor

#: One cheap kernel, where the choice is not what is tested.
quick = partial(InfiniteWidthRegressor, kernel=partial(NNGPKernel, depth=1))


def curve(x):
    return np.sin(2 * x[:, 0]) + np.abs(x[:, 1])


def table(n, features=3, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, features))
    return x, curve(x) + (noise(x) if callable(noise) else noise) * rng.normal(size=n)


def covered(regressor, x, y, level=0.95):
    lower, upper = regressor.predict_interval(x, level)
    return np.mean((lower <= y) & (y <= upper))
