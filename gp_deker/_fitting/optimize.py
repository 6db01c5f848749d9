"""Running searches on a model, and leaving it at the best point found."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NotPSDError
from scipy.optimize import Bounds
from tqdm.auto import tqdm

from .._support.reporting import NO_WARNINGS
from .._support.threads import single_threaded_scipy
from .coordinates import Coordinates, Vector
from .likelihood import NUMERICAL_FAILURES, evidence
from .search import NOISY, Patience, Search
from .start import natural_units, scale_to_data, target_variance
from .stochastic import LogDensity


class Optimizer:
    """Maximises the evidence of a model in training mode."""

    def __init__(self, model: ExactGP, max_iter: int, progress: bool) -> None:
        self._model, self._max_iter, self._progress = model, max_iter, progress
        self._points = model.train_targets.numel()
        scale = math.sqrt(target_variance(model.train_targets.double().flatten()))
        self._log_scale = math.log(scale)
        self._coordinates, self.density = Coordinates(model, natural_units(model, scale), {}), LogDensity()
        self._originals = [parameter.detach().clone() for parameter in self._coordinates.parameters]
        self._failure: Exception | str = "Its gradient is not finite."

    def starts(self) -> list[Vector]:
        """A start scaled to the data, if there is one, and the model's own."""
        starts = [self._coordinates.read()]
        try:
            with searching(self._model), contextlib.suppress(*NUMERICAL_FAILURES):
                scale_to_data(self._model)
                starts.insert(0, self._coordinates.read())
        finally:
            self._restore()
        return starts

    def run(self, starts: list[Vector], patience: Patience) -> Search:
        """Search from the first start in full. A later search is dropped if it falls behind the one before."""
        searches = [self._search_from(start, patience) for start in starts]
        best = self._compete(searches)
        if best.loss == math.inf:
            raise NotPSDError(
                f"fit cannot compute the likelihood at any starting point, and left the model unchanged. "
                f"{self._failure} Use model.double(), standardise the data, or start with more noise."
            )
        if not self.density.approximate:
            return best
        self.density.on_subset = False
        self._originals = [parameter.detach().clone() for parameter in self._coordinates.parameters]
        return self._compete([self._search_from(best.position, NOISY)])

    def _search_from(self, start: Vector, patience: Patience) -> Search:
        bounds = Bounds(self._coordinates.lower, self._coordinates.upper)
        return Search(self._objective, start, bounds, self._points, patience)

    def _compete(self, searches: list[Search]) -> Search:
        def show(search: Search) -> None:
            name = "log marginal likelihood"
            if self.density.approximate:
                name += " from a subset" if self.density.on_subset else ", estimated,"
            bar.set_postfix_str(f"{name} {-(search.loss + self._log_scale) * self._points:.2f}", refresh=False)
            bar.update()

        try:
            with tqdm(desc="fit", disable=not self._progress) as bar, searching(self._model):
                for search in searches:
                    search.run(0, None, show)
                for search, rival in zip(searches, [None, *searches], strict=False):
                    search.run(self._max_iter, rival, show)
        finally:
            best = min(reversed(searches), key=lambda search: search.loss)
            if best.loss < math.inf:
                self._coordinates.write(best.position)
            else:
                self._restore()
        return best

    def _restore(self) -> None:
        for parameter, original in zip(self._coordinates.parameters, self._originals, strict=True):
            parameter.data.copy_(original)

    def _objective(self, position: Vector) -> tuple[float, Vector] | None:
        self._coordinates.write(position)
        try:
            loss = -evidence(self._model, self.density).with_priors / self._points
            if not self.density.converged:
                return None
            gradient = self._coordinates.gradient(loss, position) if position.size else position
        except NUMERICAL_FAILURES as failure:
            self._failure = failure.with_traceback(None)
            return None
        return (loss.item() - self._log_scale, gradient) if np.isfinite(gradient).all() else None


@contextlib.contextmanager
def searching(model: torch.nn.Module) -> Iterator[None]:
    """The conditions under which trial points are evaluated."""
    saved = [(module, module.active_dims) for module in model.modules() if isinstance(module, Kernel)]
    try:
        # Trial points need not warn, since the final point is evaluated again.
        with torch.enable_grad(), single_threaded_scipy(), NO_WARNINGS.on():
            yield
    finally:
        # GPyTorch loses `active_dims` when an interrupt arrives while a kernel is being evaluated.
        for kernel, active_dims in saved:
            kernel.active_dims = active_dims
