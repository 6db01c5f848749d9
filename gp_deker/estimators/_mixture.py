"""Combining several GPs' predictions into one Gaussian."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from .._support.threads import GLOBAL_STATE_LOCK
from ._table import Array


def mix(weights: Array, means: Array, spreads: Array) -> Array:
    """The variances, or the covariance matrix, of a mixture whose components are along the first axis."""
    offsets = means - weights @ means
    between = weights @ offsets**2 if spreads.ndim == 2 else (offsets.T * weights) @ offsets
    return np.tensordot(weights, spreads, 1) + between


def stacking_weights(errors: Array, variances: Array) -> Array:
    """The weights under which the mixture's mean and variance give the best log score, each kept off 0 by a prior."""

    def loss(logits: Array) -> float:
        weights = softmax(logits)
        variance = mix(weights, errors, variances)
        misfit = (np.log(variance) + (weights @ errors) ** 2 / variance).sum() / 2
        return (misfit - log_softmax(logits).sum()) / errors.shape[1]

    with GLOBAL_STATE_LOCK:
        return softmax(minimize(loss, np.zeros(len(errors)), method="BFGS", jac="3-point", tol=1e-8).x)
