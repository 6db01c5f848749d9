"""A description in words. It is printed, and a saved state is compared by it."""

import zlib

from typing_extensions import assert_never

from .._positions.axis import Maps
from .description import Description, Input, Node, Nonlinear, Norm, Parameterization, Pool, Scale, Sum, Weights


def list_layers(description: Description, parameterization: Parameterization) -> list[str]:
    """One line for each node. Only under ``"standard"`` do real widths and frozen parameters make a difference."""
    lines = []
    for place, node in enumerate(description.nodes):
        sources = "" if node.sources in ((), (place - 1,)) else f" of {' and '.join(map(str, node.sources))}"
        positions = "" if node.grid == (1, 1) else f" at {_by(*node.grid)}"
        lines.append(_name(node, parameterization) + sources + positions)
    return lines


def checksum_of_positions(description: Description) -> str:
    """Tells apart what the lines do not, such as circular and zero padding."""
    places: list[object] = []
    for operation in (node.operation for node in description.nodes):
        if isinstance(operation, Input):
            places.append(operation.features)
        elif isinstance(operation, Weights | Pool):
            places += [(each.windows, [f"{w:.6g}" for row in each.weights for w in row]) for each in operation.maps]
    return f"{zlib.crc32(repr(places).encode()):08x}"


def _name(node: Node, parameterization: Parameterization) -> str:
    match operation := node.operation:
        case Input(features):
            return f"Input({len(features) // (node.grid[0] * node.grid[1])})"
        case Weights():
            return _name_of_weights(operation, node, parameterization)
        case Pool(maps):
            return f"Pool({_window(maps)})"
        case Nonlinear(activation):
            return repr(activation)
        case Norm(eps):
            return f"LayerNorm(eps={eps:g})"
        case Scale(factor):
            return f"Scale({factor:.6g})"
        case Sum():
            return "Sum"
    assert_never(operation)


def _name_of_weights(weights: Weights, node: Node, parameterization: Parameterization) -> str:
    window = _window(weights.maps)
    settings = [] if window == _by(1, 1) and node.grid == (1, 1) else [window]
    settings += [] if weights.has_bias else ["bias=False"]
    if parameterization == "standard":
        settings.append(f"fan_in={weights.fan_in}" if weights.trains_weight else "frozen weight")
        settings += ["frozen bias"] if weights.has_bias and not weights.trains_bias else []
    return f"{'Linear' if node.grid == (1, 1) else 'Conv'}({', '.join(settings)})"


def _window(maps: Maps) -> str:
    return _by(*(len(each.windows[0]) for each in maps))


def _by(height: int, width: int) -> str:
    return f"{height}x{width}"
