"""The rules for tables of vectors: an embedding of tokens, and learned positions."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._support.module_copies import tensors_of
from ..axis import identity_maps
from ..preprocessing import Recorded
from ..spatial import Tokens
from .places import table_of
from .refusals import NoLimitError
from .rules import Rules, on_grid
from .symbols import Symbol


def embedding(
    rules: Rules,
    input: Symbol,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Symbol:
    parameters = rules.unshared(weight)
    if not rules.is_inputs(input.content.node):
        raise NoLimitError("takes its tokens from a hidden layer. Take them from the inputs.")
    if max_norm is not None or scale_grad_by_freq:
        raise NoLimitError("has max_norm or scale_grad_by_freq. Leave those out.")
    # A later initialisation may have filled the row of zeros.
    padding = None if padding_idx is None or weight[padding_idx].any() else padding_idx % len(weight)
    ids = rules.tape.add_ids(rules.recorded(input), len(weight))
    tokens = rules.add_tokens(Recorded(ids.block, on_grid(ids.numbers.unsqueeze(-1))), len(weight), padding)
    result = rules.add_weights(tokens, identity_maps(rules.units(tokens)[:2]), parameters, weight.shape[1:])
    return rules.value(result, rules.units(result).numbers().view(*ids.numbers.shape, -1))


def one_hot(rules: Rules, input: Symbol, num_classes: int = -1) -> Symbol:
    if num_classes < 0 or not rules.is_inputs(input.content.node):
        raise NoLimitError(
            "uses one_hot on a hidden layer, or without num_classes. Give it the inputs and that number."
        )
    ids = rules.tape.add_ids(rules.recorded(input), num_classes)
    return rules.inputs(rules.tape.add(nn.functional.one_hot, ids, num_classes))


def positions(rules: Rules, branch: Symbol, values: Tensor) -> Symbol | None:
    """The vectors that are added to a branch, if they are looked up in a parameter with a row for each position."""
    if (found := _table_behind(rules, values)) is None:
        return None
    table, values = found
    if torch.broadcast_shapes(values.shape, branch.numbers.shape) != branch.numbers.shape:
        return None
    units = rules.units(rules.node_of(branch))
    size = units.height * units.width * units.channels
    if (vectors := table_of(branch.numbers % size, values.expand_as(branch.numbers), size)) is None:
        return None
    distinct, ids = vectors.view(-1, units.channels).unique(dim=0, return_inverse=True)
    # Entries that repeat along the channels are not independent.
    if 2 * len(distinct.unique()) < distinct.count_nonzero():
        return None
    node = rules.add_node(Tokens(units[:2], tuple(ids.tolist()), len(distinct), are_fixed=True), (), 1)
    result = rules.add_weights(node, identity_maps(units[:2]), rules.unshared(table), (units.channels,))
    return rules.value(result, branch.numbers.clone())


def _table_behind(rules: Rules, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """The parameter that these values are picked from, and values that tell its entries apart."""
    for table in tensors_of(rules.module).values():
        if isinstance(table, nn.Parameter) and table.dim() > 1:
            entries, picked = (table, values) if values.any() else _numbered(table, values)
            if picked.any() and picked.flatten()[0] in entries and torch.isin(picked, entries).all():
                return table, picked
    return None


@torch.enable_grad()
def _numbered(table: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For a table of zeros: numbers for its entries, and what the values would be with those. Autograd knows that."""
    entries, weights = (
        torch.arange(1, table.numel() + 1, device="cpu").view(table.shape).to(table),
        torch.zeros_like(values, requires_grad=True),
    )
    if not (table.requires_grad and values.requires_grad):
        return entries, values
    (gradient,) = torch.autograd.grad(values, table, weights, create_graph=True, allow_unused=True)
    return entries, values if gradient is None else torch.autograd.grad(gradient, weights, entries)[0]
