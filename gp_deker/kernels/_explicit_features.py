"""Features whose inner products approach a kernel as their rank grows, at a fixed cost for each row."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._network.axis import Maps, windows_of
from .._network.description import Description
from .._network.junctions import Concatenate, Sum
from .._network.layer import Hyperparameters
from .._network.norms import Affine, Normalize
from .._network.operation import Operation
from .._network.pointwise import Activate, Scale
from .._network.spatial import Fold, Input, Pool, Tokens
from .._network.weights import Weights
from .._numerics.pair import GaussianPair, safe_sqrt
from .._saved import saved_as
from .._support.lazy_kernels import evaluate, lazy_matrix, unscaled
from .._support.memory import rows_at_a_time
from ._network import NetworkKernel

#: Gives the rows at these places, so that they need not all be in memory.
Reader: TypeAlias = Callable[[Tensor], Tensor]

# Added to the landmarks' variances, in units of the root of the rounding error.
_JITTER = 0.1
# An activation keeps one direction for this many landmarks, or more if the output has room for them.
_LANDMARKS_A_DIRECTION = 4
# Its landmarks are drawn from this many times as many places, in at least this many rows.
_CANDIDATES, _FEWEST_ROWS = 4, 64
# A batch's landmarks times positions, so that an activation stays in the cache.
_BATCH_ENTRIES = 2**21


@saved_as("landmark features")
class LandmarkFeatures:
    """Nyström's features of any kernel: its values at some of the rows, whitened."""

    batch_size = 2048

    def __init__(self, kernel: Kernel, landmarks: Tensor) -> None:
        self._kernel, self._landmarks = kernel, landmarks
        self._root = _inverse_root(self._values(landmarks))

    def __call__(self, rows: Tensor) -> Tensor:
        return self._values(rows) @ self._root

    def _values(self, rows: Tensor) -> Tensor:
        return evaluate(lazy_matrix(self._kernel, rows, self._landmarks)).to_dense()


class _Units(NamedTuple):
    """At each position, ``n x height x width x features``."""

    #: Features of the covariance and, for a tangent kernel, then those of that.
    parts: tuple[Tensor, ...]
    #: Matrices that they are still to be multiplied by. That is cheaper after a pooling, and the same.
    roots: tuple[Tensor, ...] = ()

    @property
    def settled(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.matmul, self.parts, self.roots)) if self.roots else self.parts


@saved_as("landmarks")
class _Landmarks(NamedTuple):
    """Of one activation."""

    parts: tuple[Tensor, ...]
    roots: tuple[Tensor, ...]


@saved_as("layered features")
class LayeredFeatures:
    """Of a network with positions, by a Nyström step in each activation, as in Mairal's convolutional kernel networks.

    :param kernel: One for which :func:`has_layered_features` holds. Any scale is left out.
    :param order: The places of rows for ``read``, at random.
    """

    batch_size = 128

    def __init__(self, kernel: Kernel, read: Reader, order: Tensor, rank: int) -> None:
        base = unscaled(kernel).base
        assert isinstance(base, NetworkKernel)
        self._kernel, self._landmarks, self._basis = base, dict[int, _Landmarks](), None
        nodes, generator = base._description.nodes, torch.Generator().manual_seed(0)
        positions = {i: math.prod(node.grid) for i, node in enumerate(nodes) if isinstance(node.operation, Activate)}
        self.batch_size = rows_at_a_time(self.batch_size, read(order[:1]).numel())
        in_cache = _BATCH_ENTRIES // int(rank * max(positions.values(), default=1) ** 0.5)
        self._small_batch = min(max(1, in_cache), self.batch_size)
        for place, size in positions.items():
            # The output holds the last activation's features once for each part of the image that it keeps apart.
            later = (_widening(node.operation) for node in nodes[place + 1 :])
            parts = math.prod(later) if place == max(positions) else math.inf
            # So each layer takes about the same work.
            count = max(min(int(2 * rank / min(size**0.5, parts)), rank), _LANDMARKS_A_DIRECTION)
            directions = max(count // _LANDMARKS_A_DIRECTION, int(rank / parts))
            rows = order[: max(_FEWEST_ROWS, _CANDIDATES * count // size)]
            candidates = self._candidates(
                place, map(read, rows.split(self._small_batch)), _CANDIDATES * count / len(rows), generator
            )
            self._landmarks[place] = self._choose(place, candidates, count, directions, generator)
        if self(read(order[:1])).size(-1) > rank + 1:
            sample = torch.cat([self(read(each)) for each in order[:rank].split(self.batch_size)])
            self._basis = sample.T @ _inverse_root(sample @ sample.T)

    def __call__(self, rows: Tensor) -> Tensor:
        nodes = self._kernel._description.nodes
        # Positions take small batches. What follows them is quicker for all rows at once.
        end = 1 + max(
            place for place, node in enumerate(nodes) if any(nodes[each].grid != (1, 1) for each in node.sources)
        )
        batches = [self._run({}, each, range(end)) for each in rows.split(self._small_batch)]
        results = {
            place: units._replace(
                parts=tuple(map(torch.cat, zip(*(each[place].parts for each in batches), strict=True)))
            )
            for place, units in batches[0].items()
        }
        features = self._run(results, rows, range(end, len(nodes)))[len(nodes) - 1].settled[-1].flatten(1)
        return features if self._basis is None else features @ self._basis

    def _candidates(
        self, place: int, batches: Iterator[Tensor], each: float, generator: torch.Generator
    ) -> list[Tensor]:
        """The inputs of an activation, at about this many random positions of each row."""
        found, (source,) = [], self._kernel._description.nodes[place].sources
        for rows in batches:
            parts = [part.flatten(0, 2) for part in self._run({}, rows, range(source + 1))[source].settled]
            kept = torch.randperm(len(parts[0]), generator=generator, device="cpu")[: math.ceil(each * len(rows))]
            found.append([part[kept] for part in parts])
        return [torch.cat(part) for part in zip(*found, strict=True)]

    def _choose(
        self, place: int, candidates: list[Tensor], count: int, directions: int, generator: torch.Generator
    ) -> _Landmarks:
        # A blank patch would be a wasted landmark.
        chances = _lengths(candidates[0]).flatten().cpu()
        chosen = torch.multinomial(chances, min(count, len(chances)), generator=generator)
        landmarks = tuple(part[chosen] for part in candidates)
        roots = list(map(_inverse_root, self._activate(place, landmarks, landmarks)))
        if directions < len(chosen):
            for number, values in enumerate(self._activate(place, tuple(candidates), landmarks)):
                features = values @ roots[number]
                roots[number] = roots[number] @ torch.linalg.eigh(features.T @ features).eigenvectors[:, -directions:]
        return _Landmarks(landmarks, tuple(roots))

    def _activate(self, place: int, parts: tuple[Tensor, ...], landmarks: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The kernels after an activation, between these features and its landmarks."""
        operation = self._kernel._description.nodes[place].operation
        assert isinstance(operation, Activate)
        left, right = _lengths(parts[0]), _lengths(landmarks[0])
        versine = (parts[0] @ landmarks[0].T).div_(left).div_(-right.T).add_(1).clamp_(0, 2)
        pair, activation = GaussianPair(left, right.T, versine), operation.activation
        tangents = (
            one @ two.T * activation.derivative_product(pair) for one, two in zip(parts[1:], landmarks[1:], strict=True)
        )
        return activation.product(pair), *tangents

    def _run(self, results: dict[int, _Units], rows: Tensor, places: range) -> dict[int, _Units]:
        """The features of the nodes that are still to be read after these."""
        description = self._kernel._description
        rows, _, values = self._kernel._prepare(*self._kernel._active_columns(rows, None))
        for place in places:
            sources = [results[each] for each in description.nodes[place].sources]
            results = {key: each for key, each in results.items() if description.last_readers[key] > place}
            results[place] = self._node(place, sources, rows, values)
        return results

    def _node(self, place: int, sources: list[_Units], rows: Tensor, values: dict[str, Tensor]) -> _Units:
        """:param values: The kernel's hyperparameters."""
        description = self._kernel._description
        operation = description.nodes[place].operation
        if isinstance(operation, Input):
            units = operation.finite(rows / values["lengthscale"])
            units = units / units.size(-1) ** 0.5
            return _Units((units,) if self._kernel._train is None else (units, units[..., :0]))
        if isinstance(operation, Pool):
            return sources[0]._replace(parts=tuple(_pooled(each, operation.maps) for each in sources[0].parts))
        if isinstance(operation, Activate):
            landmarks = self._landmarks[place]
            return _Units(self._activate(place, sources[0].settled, landmarks.parts), landmarks.roots)
        if isinstance(operation, Weights):
            own = Hyperparameters.of(values).columns(list(description.weights).index(place), 1)
            return _Units(_after_weights(operation, sources[0].settled, own.stds))
        return _Units(_after(operation, [each.settled for each in sources]))


def has_layered_features(kernel: Kernel) -> bool:
    """They keep no means, so they leave out shifts, gates, and norms that centre what an activation gave."""
    base = unscaled(kernel).base
    if not (isinstance(base, NetworkKernel) and base._description.has_positions and base._train != "readout"):
        return False
    return all(_has_rule(base._description, place) for place in range(len(base._description.nodes)))


def _has_rule(description: Description, place: int) -> bool:
    operation, sources, *_ = description.nodes[place]
    if isinstance(operation, Weights) and (operation.has_uniform_weight or operation.has_uniform_bias):
        return False
    if isinstance(operation, Normalize) and (
        len(sources) > 1 or (operation.centres and _has_mean(description, sources[0]))
    ):
        return False
    known = Input, Tokens, Weights, Activate, Pool, Fold, Scale, Affine, Normalize, Sum, Concatenate
    return type(operation) in known and not operation.shifts


def _has_mean(description: Description, place: int) -> bool:
    operation, sources, *_ = description.nodes[place]
    if isinstance(operation, Weights | Activate | Input):
        return not isinstance(operation, Weights)
    return any(_has_mean(description, source) for source in sources)


def _widening(operation: Operation) -> int:
    """How many positions' features it puts side by side."""
    return 1 if isinstance(operation, Pool) else math.prod(each.window for each in operation.maps or ())


def _lengths(features: Tensor) -> Tensor:
    """Positive, and with a last dimension of 1."""
    return safe_sqrt(torch.linalg.vector_norm(features, dim=-1, keepdim=True).square())


def _pooled(units: Tensor, maps: Maps) -> Tensor:
    """By a matrix for each axis, which is quicker than gathering the windows of many features."""
    down, across = (each.gather(torch.eye(each.size).to(units), 0).sum(1) for each in maps)
    return across @ (down @ units.flatten(2)).unflatten(2, units.shape[2:])


def _after_weights(operation: Weights, parts: tuple[Tensor, ...], stds: dict[str, Tensor]) -> tuple[Tensor, ...]:
    weight = stds["weight_variance"]
    inputs, *tangent = (windows_of(part, operation.maps).flatten(3) for part in parts)
    ones = inputs.new_ones(*inputs.shape[:-1], 1)
    units = torch.cat([weight * inputs, stds["bias_variance"] * ones], -1) if operation.biased else weight * inputs
    if not tangent:
        return (units,)
    own = [units]
    if operation.is_standard:
        own = [operation.fan_in**0.5 * inputs] * operation.trains_weight + [ones] * operation.trains_bias
    return units, torch.cat([weight * tangent[0], *own], -1)


def _after(operation: Operation, sources: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """An operation that treats the covariance and the tangent kernel alike."""
    if isinstance(operation, Sum | Concatenate):
        # The branches are independent, so their covariances add up.
        shares = operation.shares if isinstance(operation, Concatenate) else (1.0, 1.0)
        scaled = [[share**0.5 * part for part in parts] for share, parts in zip(shares, sources, strict=True)]
        return tuple(torch.cat(each, -1) for each in zip(*scaled, strict=True))
    (parts,) = sources
    if isinstance(operation, Fold):
        return tuple(windows_of(part, operation.maps).flatten(3) for part in parts)
    if isinstance(operation, Normalize):
        variance = operation._average([parts[0].square().sum(-1, keepdim=True)], 1)
        return tuple(operation.gain * part * (variance + operation.eps).rsqrt() for part in parts)
    return tuple(map(operation.finite, parts))


def _inverse_root(gram: Tensor) -> Tensor:
    """A matrix that whitens the values at the landmarks."""
    variances = gram.diagonal().double()
    jitter = _JITTER * torch.finfo(gram.dtype).eps ** 0.5 * (variances + 1e-3 * variances.mean()) + 1e-30
    factor = psd_safe_cholesky(gram.double() + jitter.diag_embed())
    return torch.linalg.solve_triangular(factor, torch.eye(len(gram)).to(factor), upper=False).T.to(gram.dtype)
