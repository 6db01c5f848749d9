"""The rules for norms, and for gains and shifts of the channels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..norms import Affine, OverChannels
from .builder import for_each
from .places import table_of, varies_in_sum
from .refusals import NoLimitError
from .rules import Rules
from .symbols import Symbol


def over_channels(rules: Rules, input: Symbol, *args: Any, read: Callable[..., OverChannels], **kwargs: Any) -> Symbol:
    """:param read: Takes the call's arguments. Its input only has the shape, and the dtype of the user's module."""
    rules.check_hidden(input := rules.straightened(input))
    like = torch.empty(input.numbers.shape, dtype=rules.dtype, device="meta")
    node, (operation, groups, gain, shift) = rules.node_of(input), read(like, *args, **kwargs)
    units, parts = rules.units(node), rules.parts(node)
    at = units.coordinates(input.numbers.reshape(*groups).flatten(0, -2))
    axes = varies_in_sum(at.down), varies_in_sum(at.across)
    if varies_in_sum(at.row) or not varies_in_sum(at.channel):
        raise NoLimitError("normalises each channel by itself. Take several together, as LayerNorm and GroupNorm do.")
    # The channels of each group. Sorted, a group has each of them once for each of its positions.
    members = at.channel.sort().values.unique(dim=0)
    positions = (units.height if axes[0] else 1) * (units.width if axes[1] else 1)
    members = members[:, ::positions]
    if members.numel() != len(members.unique()) or members.size(1) * positions != at.channel.size(1):
        raise NoLimitError("normalises uneven parts of the positions or the channels. Normalise before slicing.")
    for group in members:
        rules.check_all_channels(node, group)

    # Groups that hold the same parts in the same shares have the same limit.
    mixtures, mixture_of = parts[members].sort().values.unique(dim=0, return_inverse=True)
    labels = torch.stack([mixture_of.repeat_interleave(members.size(1)), parts[members.flatten()]])
    kinds, kind_of = labels.unique(dim=1, return_inverse=True)

    def of_kind(kind: int) -> tuple[Affine, tuple[int, ...]]:
        mixture, own = mixtures[kinds[0, kind]].tolist(), int(kinds[1, kind])
        sources = (own, *sorted(set(mixture) - {own}))
        shares = tuple(mixture.count(each) / len(mixture) for each in sources)
        return replace(operation, axes=axes, shares=shares), sources

    return _with_gains(rules, input, members.flatten(), kind_of, of_kind, gain, shift)


def batch_norm(
    rules: Rules,
    input: Symbol,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Symbol:
    if training or running_mean is None or running_var is None:
        raise NoLimitError("takes its statistics from the batch, which mixes the rows. Give it running statistics.")
    if running_mean.any() or (running_var != 1).any():
        raise NoLimitError(
            "is a trained batch norm, whose statistics belong to one draw of the weights. Pass a fresh module, or call "
            "its reset_running_stats()."
        )
    gain = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shape = -1, *[1] * (input.numbers.dim() - 2)
    return scale_channels(rules, input, gain.view(shape), None if bias is None else bias.view(shape))


def scale_channels(rules: Rules, input: Symbol, gain: Tensor | None, shift: Tensor | None = None) -> Symbol:
    rules.check_hidden(input := rules.straightened(input))
    node = rules.node_of(input)
    channels = rules.units(node).coordinates(input.numbers).channel.unique()
    return _with_gains(
        rules, input, channels, rules.parts(node)[channels], lambda part: (Affine(), (part,)), gain, shift
    )


def _with_gains(
    rules: Rules,
    input: Symbol,
    channels: Tensor,
    kinds: Tensor,
    of_kind: Callable[[int], tuple[Affine, tuple[int, ...]]],
    gain: Tensor | None,
    shift: Tensor | None,
) -> Symbol:
    """:param of_kind: Gives the operation and its sources for the channels of one kind."""
    node = rules.node_of(input)
    units = rules.units(node)

    def by_channel(values: Tensor | None, default: float) -> Tensor:
        values = torch.tensor(default, dtype=torch.float64, device="cpu") if values is None else values.double()
        fits = torch.broadcast_shapes(values.shape, input.numbers.shape) == input.numbers.shape
        table = (
            table_of(input.numbers % units.channels, values.expand_as(input.numbers), units.channels) if fits else None
        )
        if table is None:
            raise NoLimitError("has gains or shifts that differ between the positions. Give each channel one.")
        return table[channels]

    gains, shifts = by_channel(gain, 1.0), by_channel(shift, 0.0)

    def part_for(kind: int) -> int:
        (operation, sources), own = of_kind(kind), (gains[kinds == kind], shifts[kinds == kind])
        if not own[0].any():
            raise NoLimitError("has a gain of zero. Leave that branch out, or give it a gain.")
        operation, is_uneven = replace(operation, **Affine.summary(*own)), not Affine.are_even(*own)
        if is_uneven and not rules.are_alike(sources[0]):
            raise NoLimitError("has uneven gains for the inputs or a flattened part. Call its reset_parameters().")
        if type(operation) is Affine and not is_uneven:
            return rules.add(operation, *sources)
        return rules.add_node(operation, sources, is_uneven=is_uneven)

    return rules.value(rules.with_parts(node, channels, for_each(kinds, part_for)), input.numbers.clone())
