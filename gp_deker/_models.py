"""Checks of a user's ``ExactGP`` that fitting and gradient flow share."""

import torch
from gpytorch import settings
from gpytorch.models import ExactGP
from torch import Tensor

from ._checks import check_finite


def check_model(model: object, *, allow_missing_targets: bool = False) -> None:
    if not isinstance(model, ExactGP):
        remedy = "Pass each of model.models in turn." if hasattr(model, "models") else "Wrap the kernel in one."
        raise TypeError(f"model must be a gpytorch.models.ExactGP; got a {type(model).__name__}. {remedy}")
    if model.train_inputs is None or model.train_targets is None or model.train_targets.numel() == 0:
        raise ValueError("model has no training data. Pass them to its constructor, or call model.set_train_data.")
    for inputs in model.train_inputs:
        check_finite("model.train_inputs", inputs)
    if not (allow_missing_targets and settings.observation_nan_policy.value() == "mask"):
        check_finite("model.train_targets", model.train_targets)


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
