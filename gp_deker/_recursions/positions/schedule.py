"""Which pairs of positions a result needs, and an order of work that holds few of them at a time.

Each axis is planned by itself, and a node's state is an array of its vertical pairs by its horizontal pairs. Without
pooling only equal positions are needed. With it all may be, but a convolution never mixes pairs whose positions are
different distances apart. So between two poolings, in a *pass*, each axis falls into independent *groups* of pairs.
A *block* is one group of each axis, and goes through all the nodes of its pass while it is in the cache.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..._network.axis import Indices, Links, identity_maps
from .nodes import Chain, Mix, SpatialNode


class Move(NamedTuple):
    """Adds a source node's part to a :class:`Mix`. If both are the same node, it loads a block of the stored array."""

    source: int
    target: int
    #: Whether the target is stored whole, for a later pass.
    stores: bool

    @property
    def loads(self) -> bool:
        return self.source == self.target


class Pairs(NamedTuple):
    """The position in the left row and in the right row, for each pair."""

    left: Indices
    right: Indices


class Route(NamedTuple):
    """A move within one group."""

    #: The places in the two arrays that the links count: all of a block's, or some of a stored array's.
    targets: Indices
    sources: Indices
    links: Links


class Group(NamedTuple):
    pairs: dict[int, Pairs]
    routes: dict[Move, Route]


class Pass(NamedTuple):
    #: Moves, and the numbers of the nodes that act on each pair alone.
    steps: list[Move | int]
    vertical: list[Group]
    horizontal: list[Group]

    @property
    def block_shape(self) -> tuple[int, int]:
        """No array in any block is larger."""
        height, width = (
            max(len(pairs.left) for group in groups for pairs in group.pairs.values())
            for groups in (self.vertical, self.horizontal)
        )
        return height, width


class BlockSchedule(NamedTuple):
    passes: list[Pass]
    #: The shape of each needed node's whole array.
    shapes: dict[int, tuple[int, int]]
    #: The nodes that are stored whole. The last, one beyond the nodes, is the result: the pairs of equal positions.
    stored: list[int]

    def entries(self, node: int) -> int:
        return self.shapes[node][0] * self.shapes[node][1]


def plan(nodes: Sequence[SpatialNode], group_size: int) -> BlockSchedule:
    """For the last node at equal positions. Small groups are joined, up to about this many pairs."""
    nodes = [*nodes, Mix((len(nodes) - 1,), identity_maps(nodes[-1].grid))]
    live = {len(nodes) - 1}
    for number in reversed(range(len(nodes))):
        live.update(nodes[number].sources if number in live else ())
    needed = {number: nodes[number] for number in sorted(live)}
    passes, axes = _steps(needed), [_Axis(needed, axis) for axis in (0, 1)]
    vertical, horizontal = axes
    return BlockSchedule(
        [Pass(steps, *(axis.groups(steps, group_size) for axis in axes)) for steps in passes],
        {number: (len(vertical.pairs[number]), len(horizontal.pairs[number])) for number in needed},
        sorted({step.target for steps in passes for step in steps if isinstance(step, Move) and step.stores}),
    )


def _steps(nodes: dict[int, SpatialNode]) -> list[list[Move | int]]:
    """Those of each pass."""
    passes: dict[int, list[Move | int]] = defaultdict(list)
    pass_of: dict[int, int] = {}
    result = max(nodes)
    for number, node in nodes.items():
        earlier = {pass_of[source] for source in (*node.sources, *(node.after if isinstance(node, Mix) else ()))}
        pass_of[number] = max(earlier, default=0)
        if not isinstance(node, Mix):
            passes[pass_of[number]].append(number)
            continue
        stores = node.pools or len(earlier) > 1 or number == result
        for source in node.sources:
            passes[pass_of[source]].append(Move(source, number, stores))
        if stores and number != result:
            pass_of[number] += 1
            passes[pass_of[number]].append(Move(number, number, stores=False))
    return list(passes.values())


class _Axis:
    """The pairs that each node needs along one axis, in the numbering of :meth:`AxisMap.links`."""

    def __init__(self, nodes: dict[int, SpatialNode], axis: int) -> None:
        self._nodes, self._axis = nodes, axis
        self.pairs: dict[int, Indices] = defaultdict(lambda: np.empty(0, np.int64))
        self._links: dict[int, Links] = {}
        size = nodes[max(nodes)].grid[axis]
        self.pairs[max(nodes)] = np.arange(size) * (size + 1)
        for number, node in reversed(nodes.items()):
            read = self.pairs[number]
            if isinstance(node, Mix):
                self._links[number] = node.maps[axis].links(read)
                read = self._links[number].source
            for source in node.sources:
                self.pairs[source] = _distinct(np.concatenate([self.pairs[source], read]))
        # A chain works on its source's array as it is.
        for number, node in nodes.items():
            if isinstance(node, Chain):
                self.pairs[number] = self.pairs[node.sources[0]]

    def groups(self, steps: list[Move | int], group_size: int) -> list[Group]:
        links = {step: self._links_of(step) for step in steps if isinstance(step, Move)}
        labels = self._labels(steps, links, group_size)
        groups = [Group({}, {}) for _ in range(1 + max(each.max(initial=0) for each in labels.values()))]
        members = {node: _sorted_into(len(groups), each) for node, each in labels.items()}
        for node, parts in members.items():
            for group, part in zip(groups, parts, strict=True):
                group.pairs[node] = Pairs(*np.divmod(self.pairs[node][part], self._nodes[node].grid[self._axis]))
        for move, each in links.items():
            label = labels[move.source][each.source] if move.stores else labels[move.target][each.target]
            for number, part in enumerate(_sorted_into(len(groups), label)):
                target, source = each.target[part], each.source[part]
                targets = _distinct(target) if move.stores else members[move.target][number]
                sources = members[move.source][number]
                groups[number].routes[move] = Route(
                    targets if move.stores else np.arange(len(targets)),
                    sources if move.loads else np.arange(len(sources)),
                    Links(targets.searchsorted(target), sources.searchsorted(source), each.weight[part]),
                )
        return groups

    def _links_of(self, move: Move) -> Links:
        """Between places in the two whole arrays."""
        pairs = self.pairs[move.source]
        if move.loads:
            return Links(np.arange(len(pairs)), np.arange(len(pairs)), np.ones(len(pairs)))
        links = self._links[move.target]
        return links._replace(source=pairs.searchsorted(links.source))

    def _labels(self, steps: list[Move | int], links: dict[Move, Links], group_size: int) -> dict[int, Indices]:
        """For each node of the pass, the group of each of its pairs."""
        vertices: dict[int, Indices] = {}
        count, edges = 0, [np.empty((2, 0), np.int64)]
        for step in steps:
            if isinstance(step, Move) and step.stores:
                continue
            number = step.target if isinstance(step, Move) else step
            if isinstance(node := self._nodes[number], Chain):
                vertices[number] = vertices[node.sources[0]]
                edges += [np.stack([vertices[number], vertices[other]]) for other in node.sources[1:]]
            elif number not in vertices:
                vertices[number] = count + np.arange(len(self.pairs[number]))
                count += len(self.pairs[number])
            if isinstance(step, Move):
                edges.append(
                    np.stack([vertices[number][links[step].target], vertices[step.source][links[step].source]])
                )
        ends = np.concatenate(edges, axis=1)
        graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
        components, component = connected_components(graph, directed=False)
        sizes = np.max([np.bincount(component[each], minlength=components) for each in vertices.values()], axis=0)
        _, group = np.unique((sizes.cumsum() - 1) // group_size, return_inverse=True)
        return {number: group[component[each]] for number, each in vertices.items()}


def _sorted_into(count: int, labels: Indices) -> list[Indices]:
    """For each label, the places that have it, in order."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=count).cumsum()[:-1])


def _distinct(numbers: Indices) -> Indices:
    """In order. Asked for counts too, NumPy sorts, which for these numbers is many times faster than its hashing."""
    return np.unique(numbers, return_counts=True)[0]
