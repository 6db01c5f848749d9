"""What the functions of this package need from a :class:`Network` or from any other module."""

from torch import Tensor, nn

from .._jacobians.linearization import Linearization, ModuleSnapshot
from .._support.checks import Train, check_choice, check_finite, check_module
from .._support.module_copies import is_trainable, tensors_of
from ._inputs import check_rows
from ._network import Network


def check_inputs(network: nn.Module, name: str, x: Tensor) -> None:
    if isinstance(check_module(network), Network) or not isinstance(x, Tensor) or x.dim() == 0:
        check_rows(name, x)
    check_finite(name, x)


def matched_targets(outputs: Tensor, y: Tensor) -> Tensor:
    """In the shape of the outputs. A vector would otherwise broadcast against a column, with no error."""
    if outputs.shape not in (y.shape, (*y.shape, 1)):
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but the outputs have {tuple(outputs.shape)}. Pass one target a row for "
            "each output."
        )
    check_finite("y", y)
    return y.reshape(outputs.shape)


def trained_names(network: nn.Module, train: Train, x: Tensor) -> list[str]:
    """Of the parameters that a mode of training moves. A module's readout is the last submodule to use any."""
    if isinstance(network, Network):
        return list(network._trained(train))
    names = [name for name, parameter in tensors_of(network).items() if is_trainable(parameter)]
    if check_choice("train", train, Train) == "readout":
        owner = readout_names(network, x)
        names = [name for name in names if name in owner]
    if not names:
        raise ValueError(f"No parameter of train={train!r} requires a gradient. Call requires_grad_() on the module.")
    return names


def readout_names(network: nn.Module, x: Tensor) -> list[str]:
    names = [name for name, each in tensors_of(network).items() if isinstance(each, nn.Parameter)]
    return linearize(network, names).readout_names(x)


def linearize(network: nn.Module, names: list[str]) -> Linearization:
    return Linearization(*ModuleSnapshot.of(network), dict.fromkeys(names, 1.0))
