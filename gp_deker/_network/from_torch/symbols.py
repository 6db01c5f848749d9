"""What a tensor of the module is in the limit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .expression import Expression
from .refusals import Scope


@dataclass
class Content:
    """What a tensor holds: an elementwise function of a node. Views of one tensor share it.

    :param node: ``None`` for the inputs, which become a node once a layer shows what it takes for their channels.
    :param scope: Where the function was last added to.
    :param block: For the inputs, which block of the preprocessing they are.
    """

    node: int | None
    expression: Expression
    scope: Scope
    block: int = 0


@dataclass(frozen=True)
class Symbol:
    """Stands in for a tensor that depends on the inputs.

    :param numbers: In the shape of the tensor, which of the node's units each element is.
    """

    content: Content
    numbers: Tensor

    def has_same_units(self, other: "Symbol") -> bool:
        one, two = self.content, other.content
        return (one.node, one.block) == (two.node, two.block) and torch.equal(self.numbers, other.numbers)


def overwrite(target: Symbol, result: Symbol) -> bool:
    """What a call has done in place, all views of the tensor see. That cannot be told of a part of a tensor."""
    numbers = target.numbers
    is_whole = numbers.nbytes == numbers.untyped_storage().nbytes() and torch.equal(numbers, result.numbers)
    if is_whole:
        vars(target.content).update(vars(result.content))
    return is_whole
