"""Checks of a user's ``ExactGP`` and its targets."""

import torch
from gpytorch import settings
from gpytorch.models import ExactGP
from torch import Tensor

from .checks import check_finite, check_float64


def check_model(model: object, user: str) -> None:
    """Refuse what ``user``, the name of a function or class, cannot work with."""
    if not isinstance(model, ExactGP):
        remedy = "Pass each of model.models in turn." if hasattr(model, "models") else "Wrap the kernel in one."
        raise TypeError(f"model must be a gpytorch.models.ExactGP; got a {type(model).__name__}. {remedy}")
    if model.train_inputs is None or model.train_targets is None or model.train_targets.numel() == 0:
        raise ValueError("model has no training data. Pass them to its constructor, or call model.set_train_data.")
    check_float64(user, model.train_targets)
    for inputs in model.train_inputs:
        check_finite("model.train_inputs", inputs)
    targets = model.train_targets
    if missing_targets(targets, ("mask",)) is not None:
        targets = targets.masked_fill(targets.isnan(), 0.0)
    check_finite("model.train_targets", targets)


def missing_targets(targets: Tensor, policies: tuple[str, ...] = ("mask", "fill")) -> Tensor | None:
    """Which of the ``... x n`` targets to leave out under GPyTorch's ``observation_nan_policy``, if any.

    Under ``"mask"`` the result has shape ``n``: a point that is missing in one member of a batch is left out of all.
    """
    missing, policy = targets.isnan(), settings.observation_nan_policy.value()
    if not missing.any():
        return None
    if policy not in policies:
        raise ValueError(
            f"model.train_targets must be finite, but holds {int(missing.sum())} NaN value(s). Drop those rows, or "
            "have them left out: with gpytorch.settings.observation_nan_policy('mask')."
        )
    return missing.reshape(-1, missing.size(-1)).any(0) if policy == "mask" else missing


def check_targets(name: str, targets: Tensor, shape: torch.Size, event_rank: int) -> None:
    """Refuse targets that would broadcast against predictions of this shape into something else than was meant."""
    try:
        torch.broadcast_shapes(targets.shape, shape)
        fits = targets.shape[-event_rank:] == shape[-event_rank:]
    except RuntimeError:
        fits = False
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(targets.shape)}, but the model describes {tuple(shape)} values. "
            "Use y.squeeze(-1) for one output, or the shape (outputs, n) for several."
        )
