"""How both estimators fit a model's hyperparameters."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NotPSDError
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from .._fitting.optimize import Optimizer
from .._fitting.search import Patience
from .._support.lazy_kernels import unscaled
from ._kernels import tied_lengthscales


class Fitter(NamedTuple):
    """An estimator's settings for a search by marginal likelihood."""

    max_iter: int
    progress: bool
    device: torch.device
    #: The table's column for each feature. The features of one column share a lengthscale.
    sources: NDArray[np.intp]
    #: A user's kernel may start from values that they chose.
    tries_own_start: bool

    def run(self, model: ExactGP, *, resumes: bool = False) -> int:
        """Returns the number of iterations."""
        ties = tied_lengthscales(model.covar_module, self.sources)
        optimizer = Optimizer(model.train(), self.max_iter, self.progress, ties)
        # The last nats of the likelihood would take half the time, and do not improve predictions.
        patience = Patience(window=3, gain=min(model.train_targets.size(-1) / 400, 2.5))
        starts = optimizer.starts()
        try:
            search = optimizer.run(starts[-1:] if resumes else starts[: 1 + self.tries_own_start], patience)
        except NotPSDError:
            # A fit that ended near the limits of rounding may lie beyond them on other rows or noises.
            search = optimizer.run(starts[:1], patience)
        iterations = len(search.history)
        if iterations >= self.max_iter:
            name = type(unscaled(model.covar_module).base).__name__
            message = f"The {name} was still improving after {self.max_iter} iterations. Raise max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return iterations
