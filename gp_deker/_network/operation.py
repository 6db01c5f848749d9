"""What every operation of a network has to say about itself."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .axis import Maps
from .layer import Layer


class Role(NamedTuple):
    """What one kernel asks of one operation."""

    #: Which column of the variances is its own, if it has weights.
    column: int
    #: Whether its weights are among those that train, and whether those of earlier layers are.
    trains: bool
    below_trained: bool
    #: Whether to spend three times the work on keeping the digits of tiny versines.
    magnify: bool
    #: Whether any layer of the network needs the mean of an activation.
    needs_means: bool


class Operation(ABC):
    """A step of a network. A subclass is a frozen dataclass that holds no tensors.

    Its ``str`` is printed with the kernel, and a ``state_dict`` only loads into a kernel with the same, apart from
    what is :attr:`drawn`.
    """

    #: How it moves between positions first, if it does. That sets the shape of its output.
    maps: Maps | None = None
    #: Whether it only multiplies one source, by constants or by weights.
    is_linear: bool = False
    #: The fields that are read from the values of a module's parameters, and so may differ between two draws of them.
    #: Like the variances, they are loaded from a ``state_dict``.
    drawn: ClassVar[tuple[str, ...]] = ()

    @property
    def is_homogeneous(self) -> bool:
        """Whether scaling its input by c > 0 scales its output by c."""
        return self.is_linear

    @property
    def shifts(self) -> bool:
        """Whether it adds a constant to every unit."""
        return False

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def finite(self, *sources: Any, **_: Any) -> Tensor:
        """Its output at a finite width. Units are ``... x channels``, or ``n x height x width x channels``."""

    def layers(self, role: Role) -> list[Layer]:
        """What it does to the states at each position by itself."""
        return [self] if isinstance(self, Layer) else []
