"""Error bars for a trained network."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from typing_extensions import Self

from .._jacobians.factors import Jacobian
from .._saved import Saved
from .._support.checks import check_choice, check_count, check_module, check_number
from .._support.memory import require_memory
from .._support.reporting import Progress
from .curvature import Route
from .data import Batches
from .fitting import LaplaceSettings, LikelihoodName, WeightPosterior, fit_posterior
from .likelihoods import log_probabilities, logit_variances
from .network import Block, TrainedNetwork, uncertain_names

# Outputs that always move together, or that no uncertain weight moves, have a singular covariance.
_RELATIVE_JITTER, _LEAST_VARIANCE = 1e-12, torch.finfo(torch.float32).tiny


class LinearizedLaplace(Saved):
    """The linearised Laplace approximation: a Gaussian posterior on a trained network's weights, and so on its outputs.

    The parameters that require gradients are the uncertain ones, so a frozen body gives a last-layer approximation.
    :meth:`fit` copies the module as it is then, in eval mode, and never changes it.

    :param module: It takes a batch of inputs, and returns one tensor or a record with ``logits``. A classifier gives a
        logit for each class, or a single one for two. In eval mode it must not be random, and rows must not interact.
    :param likelihood: ``"regression"`` or ``"classification"``.
    :param prior_precision: Of each uncertain weight. By default it is chosen.
    :param noise: The variance of a regression's noise: one number, or one for each output. By default it is chosen.
    :param route: The exact ``"function_space"`` or ``"weight_space"``, ``"low_rank"``, or ``"auto"`` to go by size.
    :param rank: The most directions on the low-rank route. By default 1024, or as many as memory allows.
    :param progress: Whether work that takes more than a few seconds shows a bar.

    Example::

        net = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))  # once trained
        prediction = LinearizedLaplace(net, "regression").fit(x_train, y_train).predict(x_test)
        mean, std = prediction.mean, prediction.stddev
    """

    def __init__(
        self,
        module: nn.Module,
        likelihood: LikelihoodName,
        *,
        prior_precision: float | None = None,
        noise: float | Sequence[float] | Tensor | None = None,
        route: Route = "auto",
        rank: int | None = None,
        progress: bool = True,
    ) -> None:
        uncertain_names(check_module(module))
        if check_choice("likelihood", likelihood, LikelihoodName) == "classification" and noise is not None:
            raise ValueError("A classifier has no noise variance. Leave noise out.")
        if check_choice("route", route, Route) not in ("auto", "low_rank") and rank is not None:
            raise ValueError(f'The {route!r} route is exact. Leave rank out, or pass route="low_rank".')
        variances = [] if noise is None else torch.as_tensor(noise, dtype=torch.float64).flatten().tolist()
        self._settings = LaplaceSettings(
            likelihood,
            None if prior_precision is None else check_number("prior_precision", prior_precision, allow_zero=False),
            [check_number("noise", each, allow_zero=False) for each in variances] or None,
            route,
            None if rank is None else check_count("rank", rank),
        )
        self._module: nn.Module | None = module
        self._fitted: WeightPosterior | None = None
        self.progress = progress

    def fit(self, x: Any, y: Any = None, *, held_out: Any = None) -> Self:
        """Fit to the rows that the network was trained on. A failure keeps an earlier fit.

        :param x: Inputs as the module takes them, which may be a dict of tensors. Or a loader of ``(inputs, targets)``
            pairs, or of dicts with ``"labels"``.
        :param y: The targets, or the labels from 0 on, unless ``x`` brings them.
        :param held_out: A pair ``(x, y)`` or a loader, of rows that training never saw. They choose the prior
            precision and the noise better than the training rows can.
        """
        module = self._posterior.network.module() if self._module is None else self._module
        training, others = Batches(x, y, needs_targets=True), None if held_out is None else Batches.held_out(held_out)
        self._fitted = fit_posterior(TrainedNetwork(module), training, others, self._settings, self.progress)
        return self

    def predict(self, x: Any) -> MultivariateNormal:
        """A Gaussian over each row's outputs, centred on the network's own. Its mean is ``rows x outputs``.

        It is that of the targets, with the noise, or that of the logits.

        :param x: Inputs or a loader, as in :meth:`fit`.
        """
        posterior, means, roots = self._posterior, [], []
        for outputs, jacobian, _ in self._blocks(x, numbers_an_output=len(posterior.noise)):
            projection = posterior.curvature.project(jacobian)
            covariance = posterior.curvature.covariances(projection, posterior.prior_precision)
            jitter = _RELATIVE_JITTER * covariance.diagonal(dim1=1, dim2=2) + _LEAST_VARIANCE
            means.append(outputs)
            roots.append(torch.linalg.cholesky(covariance + (posterior.noise + jitter).diag_embed()))
        return MultivariateNormal(self._joined(means), scale_tril=self._joined(roots))

    def predict_proba(self, x: Any) -> Tensor:
        """A classifier's probabilities, averaged over the uncertain weights: ``rows x classes``.

        :param x: Inputs or a loader, as in :meth:`fit`.
        """
        if self._settings.likelihood != "classification":
            raise ValueError("A regression has no class probabilities. Use predict.")
        curvature, results = self._posterior.curvature, []
        for logits, jacobian, _ in self._blocks(x, numbers_an_output=1):
            variances = logit_variances(
                curvature, curvature.project(jacobian), logits.new_tensor([self.prior_precision_])
            )
            results.append(log_probabilities(logits / self._posterior.temperature, variances[0]).exp())
        return self._joined(results)

    def sample(self, x: Any, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        """Joint draws of the function or the logits, with no noise: ``count x rows x outputs``.

        Each is a draw of the weights, so generators in the same state give the same functions at any rows.

        :param x: Inputs or a loader, as in :meth:`fit`.
        :param count: The number of draws.
        :param generator: Their source, on the module's device.
        """
        curvature, sizes = self._posterior.curvature, self._posterior.network.sizes
        shape, device = (check_count("count", count), 1, sum(sizes)), curvature.values.device
        require_memory(16 * math.prod(shape), device, f"Drawing {shape[2]:,} weights {count:,} times", "Lower count.")
        normal = torch.randn(shape, generator=generator, dtype=torch.float64, device=device)
        change = curvature.sampler(Jacobian.of_dense(normal, sizes), self.prior_precision_)
        blocks = self._blocks(x, numbers_an_output=count)
        return self._joined([each.outputs.unsqueeze(-1) + change(each.jacobian) for each in blocks]).movedim(-1, 0)

    def covariance(self, x1: Any, x2: Any = None) -> Tensor:
        """Of the function or the logits between rows, with no noise: ``rows x outputs x other rows x outputs``.

        :param x1: Inputs or a loader, as in :meth:`fit`. Their Jacobians are held, so put the fewer rows here.
        :param x2: Others. By default ``x1``.
        """
        blocks, curvature = self._blocks(x1, numbers_an_output=self.rank_), self._posterior.curvature
        first = Jacobian.joined([each.jacobian for each in blocks])
        with_first = curvature.covariance_with(first, self.prior_precision_)
        blocks = self._blocks(x1 if x2 is None else x2, numbers_an_output=first.shape.numel())
        return self._joined([with_first(each.jacobian) for each in blocks]).permute(2, 3, 0, 1)

    @property
    def route_(self) -> str:
        """The route taken."""
        return self._posterior.route

    @property
    def rank_(self) -> int:
        """The number of directions in weight space along which the data narrow the prior."""
        return len(self._posterior.curvature.values)

    @property
    def prior_precision_(self) -> float:
        """As given, or as chosen."""
        return self._posterior.prior_precision

    @property
    def noise_(self) -> Tensor:
        """The noise variance of each output, as given or as chosen. It is zero for logits."""
        return self._joined([self._posterior.noise])

    def __repr__(self) -> str:
        state = "not fitted"
        if self._fitted is not None:
            state = f"route={self.route_!r}, rank={self.rank_}, prior_precision={self.prior_precision_:.3g}"
        return f"LinearizedLaplace({self._settings.likelihood!r}, {state})"

    def __getstate__(self) -> dict[str, Any]:
        # A fit has its own copy of the module.
        return super().__getstate__() | {"_module": self._module if self._fitted is None else None}

    @property
    def _posterior(self) -> WeightPosterior:
        if self._fitted is None:
            raise NotFittedError("This LinearizedLaplace is not fitted. Call fit with the network's training rows.")
        return self._fitted

    def _blocks(self, x: Any, numbers_an_output: int) -> Iterator[Block]:
        """:param numbers_an_output: How many the caller keeps for each output of each row."""
        rows, network, outputs = Batches(x, needs_targets=False), self._posterior.network, len(self._posterior.noise)
        needed, what = 3 * 8 * (rows.about or 0) * outputs * numbers_an_output, f"The result for {rows.about} rows"
        require_memory(needed, network.linearization.like.device, what, "Pass fewer at a time.")
        is_empty = True
        with (bar := Progress()).counting(rows.about, self.progress, "row", "prediction"):
            for block in network.blocks(rows):
                if (own := block.outputs.size(1)) != outputs:
                    raise ValueError(f"These rows have {own} outputs, and the training rows had {outputs}. Match them.")
                yield block.double()
                is_empty = False
                bar.advance(len(block.outputs))
        if is_empty:
            raise ValueError("There are no rows to predict. Pass some.")

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """In the module's precision."""
        return torch.cat(parts).to(self._posterior.network.linearization.like)
