"""The rules for fixed linear maps over the positions, such as a graph's adjacency."""

from typing import Any

import torch
from torch import Tensor, nn

from ..axis import AxisMap
from ..pointwise import Scale
from ..spatial import Pool
from .places import varies_in_sum
from .refusals import NoLimitError
from .rules import Rules
from .symbols import Symbol
from .windows import matrix_map

_NO_FIXED_MATRIX = (
    "has a matrix product that is not one of a branch with a fixed matrix over its positions. Apply weights with a "
    "Linear, and keep a fixed matrix in a buffer."
)


def matmul(rules: Rules, input: Any, other: Any) -> Symbol:
    if isinstance(other, Symbol):
        return along(rules, other, _fixed(input), -2, keepdim=input.dim() > 1)
    matrix = _fixed(other)
    return along(rules, input, matrix.T if other.dim() > 1 else matrix, -1, keepdim=other.dim() > 1)


def linear(rules: Rules, input: Symbol, weight: Any, bias: Any = None) -> Symbol:
    """A layer of weights, unless its matrix is fixed."""
    is_fixed = isinstance(weight, Tensor) and not (isinstance(weight, nn.Parameter) or weight.requires_grad)
    return along(rules, input, _fixed(weight), -1) if is_fixed and bias is None else rules.linear(input, weight, bias)


def cumsum(rules: Rules, input: Symbol, dim: int) -> Symbol:
    size = input.numbers.size(dim)
    return along(rules, input, torch.ones(size, size, dtype=torch.float64, device="cpu").tril(), dim)


def scale_positions(rules: Rules, branch: Symbol, gains: Tensor) -> Symbol:
    """For gains that vary along one dimension."""
    return along(rules, branch, _fixed(gains.flatten().diag()), gains.shape.index(gains.numel()) - gains.dim())


def sum_of_maps(rules: Rules, first: int, second: int) -> int | None:
    """As in ``h + adjacency @ h``, if both are maps of one node that differ along one axis."""
    (source, factor, one), (other_source, other_factor, two) = (_as_map(rules, each) for each in (first, second))
    for axis in (0, 1) if source == other_source else ():
        if torch.equal(one[1 - axis], two[1 - axis]) and (total := factor * one[axis] + other_factor * two[axis]).any():
            down, across = (matrix_map((total if each == axis else one[each]).to_sparse()) for each in (0, 1))
            return rules.add_pool(source, (down, across))
    return None


def einsum(rules: Rules, equation: str, *operands: Any) -> Symbol:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    left, arrow, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        raise NoLimitError(_NO_FIXED_MATRIX)
    sides = sorted(zip(left.split(","), operands, strict=True), key=lambda each: isinstance(each[1], Symbol))
    (pair, given), (own, branch) = sides
    matrix, summed, new = _fixed(given), set(pair) - set(result), set(pair) - set(own)
    if not (len(pair) == 2 and len(summed) == len(new) == 1 and set(own) - summed == set(result) - new):
        raise NoLimitError(_NO_FIXED_MATRIX)
    (old,), (letter,) = summed, new
    before, _, after = result.partition(letter)
    numbers = torch.einsum(f"{own}->{before}{old}{after}", branch.numbers)
    dim = -1 - len(after) if "." in before else len(before)
    return along(rules, Symbol(branch.content, numbers), matrix if pair[1] in summed else matrix.T, dim)


def _as_map(rules: Rules, node: int) -> tuple[int, float, list[Tensor]]:
    """The node that this one only scales and pools, with the factor and each axis's matrix."""
    operation, sources, grid, _ = rules.nodes[node]
    if not isinstance(operation, Scale | Pool):
        return node, 1.0, [torch.eye(size, dtype=torch.float64, device="cpu") for size in grid]
    source, factor, matrices = _as_map(rules, *sources)
    if isinstance(operation, Scale):
        return source, factor * operation.factor, matrices
    return source, factor, [by.gather(each, 0).sum(1) for by, each in zip(operation.maps, matrices, strict=True)]


def _fixed(matrix: Any) -> Tensor:
    """As one matrix. A batch of them has to repeat it."""
    if not isinstance(matrix, Tensor) or matrix.requires_grad:
        raise NoLimitError(_NO_FIXED_MATRIX)
    matrices = (dense := torch.atleast_2d(matrix.to_dense().double())).reshape(-1, *dense.shape[-2:])
    if (matrices != matrices[0]).any() or not matrices.any():
        raise NoLimitError(_NO_FIXED_MATRIX)
    return matrices[0]


def along(rules: Rules, branch: Symbol, matrix: Tensor, dim: int, *, keepdim: bool = True) -> Symbol:
    """:param matrix: ``targets x sources``."""
    rules.check_hidden(branch)
    node = rules.node_of(branch)
    units = rules.units(node)
    at = units.coordinates(branch.numbers.movedim(dim, -1))
    axis = 0 if varies_in_sum(at.down) else 1
    read, others = at[1 + axis].reshape(-1, matrix.size(1)), (at.row, at[2 - axis], at.channel)
    if any(map(varies_in_sum, others)) or (read != read[0]).any():
        raise NoLimitError(_NO_FIXED_MATRIX)
    own = matrix_map(matrix.new_zeros(len(matrix), units[axis]).index_add_(1, read[0], matrix).to_sparse())
    result = rules.add_pool(
        node, (own, AxisMap.identity(units.width)) if axis == 0 else (AxisMap.identity(units.height), own)
    )
    index = [each[..., :1] for each in at]
    index[1 + axis] = torch.arange(len(matrix), device="cpu")
    numbers = rules.units(result).numbers()[tuple(index)].movedim(-1, dim).contiguous()
    return rules.value(result, numbers if keepdim else numbers.squeeze(dim))
