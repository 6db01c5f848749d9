"""What a kernel asks of its inputs."""

import math

import torch
from torch import Tensor

from .._support.autograd import has_memory, is_forward_mode
from .._support.checks import check_finite
from .._support.reporting import warn_numerical

# Rows this many times as far from the origin as from each other leave float32 too few digits for their angles.
_MAX_OFFSET_OVER_SPREAD = 30
# Fewer rows than this are often close together by design.
_MIN_ROWS = 4
# No data set resolves this many lengthscales along one column.
_MAX_LENGTHSCALES = 1e8


def active_columns(name: str, x: Tensor, active_dims: Tensor | None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(x).__name__}. Convert it with torch.as_tensor.")
    if active_dims is not None:
        if active_dims.max() >= x.size(-1):
            raise ValueError(
                f"active_dims={active_dims.tolist()} needs more features than the {x.size(-1)} of {name}. Pass all "
                "columns; the kernel selects its own."
            )
        x = x.index_select(-1, active_dims)
    return x.unsqueeze(-1) if x.dim() == 1 else x


def check_inputs(x1: Tensor, x2: Tensor, ard_num_dims: int | None, input_shape: tuple[int, ...] | None) -> None:
    if torch.jit.is_tracing():
        return
    for name, x in (("x1", x1), ("x2", x2)):
        if input_shape is not None and x.size(-1) != (length := math.prod(input_shape)):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the kernel takes each input of shape {input_shape} as one "
                f"row of {length} numbers. If those are your inputs, pass {name}.reshape(-1, {length})."
            )
    features = x1.size(-1)
    if features != x2.size(-1) or features == 0:
        raise ValueError(f"x1 has {features} features and x2 has {x2.size(-1)}. Pass the same columns in both.")
    if ard_num_dims not in (None, features):
        raise ValueError(
            f"The kernel has ard_num_dims={ard_num_dims}, but its inputs have {features} features. Build it "
            f"with ard_num_dims={features}, or select columns with active_dims."
        )
    check_finite("x1", x1)
    if x2 is not x1:
        check_finite("x2", x2)


def check_paired(x1: Tensor, x2: Tensor) -> None:
    if x1.size(-2) != x2.size(-2):
        raise ValueError(
            f"diag=True pairs x1[i] with x2[i], but x1 has {x1.size(-2)} rows and x2 has {x2.size(-2)}. Pass "
            "equally many, or ask for the whole matrix."
        )


def check_whole_rows(last_dim_is_batch: bool) -> None:
    if last_dim_is_batch:
        raise ValueError("last_dim_is_batch=True would give the module one feature at a time. Leave it out.")


def interchangeable(x1: Tensor, x2: Tensor) -> bool:
    """Whether x1 can stand in for x2. That only saves work: coinciding rows are found pair by pair regardless."""
    # A tensor does not show that a forward-mode or an enclosing torch.func derivative is being taken in it.
    if x1 is x2 or torch.jit.is_tracing() or is_forward_mode(x1) or not (has_memory(x1) and has_memory(x2)):
        return x1 is x2
    return not (torch.is_grad_enabled() and (x1.requires_grad or x2.requires_grad)) and torch.equal(x1, x2)


def warn_if_uncentred(x: Tensor, lengthscale: Tensor) -> None:
    """Warn about float32 training inputs that all point the same way, as years and timestamps do."""
    if torch.float64 in (x.dtype, lengthscale.dtype) or x.size(-2) < _MIN_ROWS:
        return
    variance, mean = torch.var_mean(x.detach() / lengthscale.detach(), dim=-2)
    spread, offset = variance.sum(-1).sqrt(), mean.norm(dim=-1)
    if ((spread > 0) & (offset > _MAX_OFFSET_OVER_SPREAD * spread)).any():
        warn_numerical(
            f"The inputs lie over {_MAX_OFFSET_OVER_SPREAD} times as far from the origin as from each other. This "
            "kernel is not stationary, and in float32 it can hardly tell such rows apart. Build it with "
            "origin=x.mean(0), or centre the inputs yourself, and prefer float64: model.double()."
        )


@torch.no_grad()
def warn_if_collapsed(x: Tensor, lengthscale: Tensor) -> None:
    """For a kernel that saturates, and so gains nothing from lengthscales far below the spread of its inputs."""
    if x.numel() and ((x.amax(-2, keepdim=True) - x.amin(-2, keepdim=True)) / lengthscale > _MAX_LENGTHSCALES).any():
        _warn_of_collapse(lengthscale)


def without_collapse(lengthscale: Tensor, x1: Tensor, x2: Tensor, homogeneous: bool) -> Tensor:
    """An optimiser can drive a lengthscale so low that gradients overflow. It then counts as a floor, with a warning.

    :param homogeneous: Whether the lengthscale also sets the kernel's amplitude, and so may have any small value.
    """
    floor = torch.finfo(lengthscale.dtype).tiny ** (2 / 7 if homogeneous else 1 / 6)
    if torch.jit.is_tracing() or not (x1.numel() and x2.numel()) or lengthscale.detach().min().item() >= floor:
        return lengthscale
    # Inputs in a tiny unit need tiny lengthscales.
    sizes = torch.maximum(*(x.detach().abs().flatten(0, -2).amax(0) for x in (x1, x2)))
    floors = floor * torch.where(sizes > 0, sizes, 1).clamp_max(1)
    floors = floors if lengthscale.size(-1) > 1 else floors.amax()
    if (lengthscale < floors).any():
        _warn_of_collapse(lengthscale)
    return torch.maximum(lengthscale, floors)


def _warn_of_collapse(lengthscale: Tensor) -> None:
    warn_numerical(
        f"A lengthscale has collapsed to about {lengthscale.detach().min():.0e}, far below the spread of the inputs. "
        "Give the kernel a lengthscale_prior or a lengthscale_constraint, as gp_deker.botorch.make_covar_module does."
    )
