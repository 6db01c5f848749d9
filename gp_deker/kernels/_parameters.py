"""The part of GPyTorch's contract that concerns parameters: construction, indexing, conversion and saved state."""

import contextlib
import copy
import difflib
import inspect
import json
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor
from typing_extensions import Self

from .._saved import Saved
from .._support.autograd import has_memory
from .._support.checks import check_count
from .._support.component import list_choices
from .._support.memory import require_memory
from ..activations import Activation
from ._hyperparameter import Hyperparameter, Value, learnable_value

_STATE_FORMAT = 2
# Other libraries' names that are too unlike ours to be taken for a misspelling.
_FOREIGN_NAMES = {"W_std": "weight_variance", "b_std": "bias_variance"}


class ParameterizedKernel(Saved, Kernel):
    """A kernel whose hyperparameters are declared as :class:`Hyperparameter` attributes.

    :param values: The starting value that the user gave, or ``None``, for every declared hyperparameter.
    :param defaults: The default start of those that this kernel's structure uses.
    :param solvable: Bounds that a hyperparameter's constraint is narrowed to.
    :param options: The user's ``<name>_prior`` and ``<name>_constraint`` keywords.
    :param widths: The last dimension of those that have one of their own.
    """

    has_lengthscale = True
    lengthscale = Hyperparameter()

    def __init__(
        self,
        values: Mapping[str, Value | None],
        defaults: Mapping[str, float],
        solvable: Mapping[str, tuple[float, float]],
        options: Mapping[str, Any],
        ard_num_dims: int | None,
        batch_shape: torch.Size | None,
        active_dims: tuple[int, ...] | None,
        widths: Mapping[str, int] | None = None,
    ) -> None:
        self._check_options(options, values)
        if ard_num_dims is not None:
            ard_num_dims = check_count("ard_num_dims", ard_num_dims)
            if active_dims is not None and (active := torch.as_tensor(active_dims).numel()) != ard_num_dims:
                raise ValueError(
                    f"ard_num_dims={ard_num_dims} does not match active_dims={active_dims}. A kernel has one "
                    f"lengthscale for each active column: use ard_num_dims={active}."
                )
        batch_shape = torch.Size(batch_shape or ())
        if (origin := values.get("origin")) is not None:
            given = Hyperparameter.as_tensor("origin", origin)
            width = given.size(-1) if given.dim() and given.size(-1) > 1 else ard_num_dims or 1
            defaults, widths = {**defaults, "origin": 0.0}, {**(widths or {}), "origin": width}
        lengthscales = math.prod(batch_shape) * (ard_num_dims or 1)
        remedy = "Lower ard_num_dims or batch_shape."
        require_memory(32 * lengthscales, torch.device("cpu"), f"A kernel with {lengthscales} lengthscales", remedy)
        super().__init__(ard_num_dims=ard_num_dims, batch_shape=batch_shape, active_dims=active_dims)

        # Each value as it was set, beside the raw value that it was rounded to.
        self._exact_values: dict[str, tuple[Tensor, Tensor]] = {}
        self._learnable: tuple[str, ...] = ()
        for name, value in values.items():
            declaration: Hyperparameter = getattr(type(self), name)
            constraint, prior = options.get(f"{name}_constraint"), options.get(f"{name}_prior")
            if name in defaults and not declaration.is_removed_by(value):
                if name in solvable:
                    constraint = declaration.narrow(self, constraint, *solvable[name])
                declaration.register(self, value, defaults[name], constraint, prior, (widths or {}).get(name))
                self._learnable += (name,)
            elif constraint is not None or prior is not None:
                raise ValueError(
                    f"{name}_{'prior' if constraint is None else 'constraint'} was given, but this kernel has no "
                    f"{name}: it starts at 0 or the kernel's structure does not use it. Give {name} a non-zero "
                    "starting value, or leave the keyword out."
                )

    def _check_options(self, options: Mapping[str, Any], names: Mapping[str, Any]) -> None:
        kinds = {f"{name}_{key}": kind for name in names for key, kind in (("prior", Prior), ("constraint", Interval))}
        for keyword, option in options.items():
            if keyword not in kinds:
                parameters = inspect.signature(self._constructor).parameters.values()
                known = list_choices(
                    keyword, [*(each.name for each in parameters if each.kind != each.VAR_KEYWORD), *kinds]
                )
                raise TypeError(f"{type(self).__name__} got the unknown keyword {keyword}={option!r}. {known}.")
            if option is not None and not isinstance(option, kinds[keyword]):
                module = "priors" if kinds[keyword] is Prior else "constraints"
                raise TypeError(f"{keyword} must be an object from gpytorch.{module}; got {keyword}={option!r}.")

    @property
    def _constructor(self) -> Callable[..., Any]:
        return type(self)

    def _structure(self) -> dict[str, str]:
        """The constructor arguments that saved hyperparameters are meaningless without."""
        raise NotImplementedError

    @property
    def _drawn(self) -> dict[int, Any]:
        """What a state holds besides the hyperparameters, and loads with them. Format 1 has none of it."""
        return {}

    def _load_drawn(self, drawn: dict[int, Any]) -> None:
        pass

    def _activations(self) -> list[Activation]:
        """Those that :meth:`_structure` describes."""
        return []

    def _range_note(self, name: str) -> str:
        """Why the hyperparameter has the bounds it has, for error messages."""
        return ""

    def __setattr__(self, name: str, value: Any) -> None:
        # A module takes any new attribute, so a misspelt hyperparameter would be ignored. A subclass may have its own.
        is_value = value is not None and isinstance(value, Real | Tensor) and not isinstance(value, torch.nn.Parameter)
        if is_value and type(self).__module__ == "gp_deker" and not name.startswith("_") and not hasattr(self, name):
            self._refuse_misspelling(name)
        super().__setattr__(name, value)

    def _refuse_misspelling(self, name: str) -> None:
        declared = [each for each in dir(type(self)) if isinstance(getattr(type(self), each), Hyperparameter)]
        # A name such as `initial_lengthscale` is a note about the hyperparameter, and no attempt to set it.
        if any(f"_{each}_" in f"_{name}_" for each in declared):
            return
        for meant in difflib.get_close_matches(_FOREIGN_NAMES.get(name, name).lower(), declared, n=1, cutoff=0.7):
            raise AttributeError(f"{type(self).__name__} has no hyperparameter {name!r}. Did you mean {meant!r}?")

    def _set_lengthscale(self, value: Value) -> None:
        self.lengthscale = value

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        # Without this, `Kernel(weight_variance=1.7).double()` would keep float32's rounding of 1.7 for good.
        untouched = {name: value for name, (value, _) in self._exact_values.items() if self._is_untouched(name)}
        super()._apply(fn, *args, **kwargs)
        if self.raw_lengthscale.dtype == torch.float64:
            for name, value in untouched.items():
                # A value on a bound can lie just outside it once the two are no longer rounded alike.
                with contextlib.suppress(ValueError):
                    setattr(self, name, value)
        return self

    def _is_untouched(self, name: str) -> bool:
        """Whether a float32 hyperparameter is still what it was last set to, under the same constraint."""
        (value, rounded), raw = self._exact_values[name], getattr(self, f"raw_{name}")
        if not raw.dtype == rounded.dtype == torch.float32 or raw.is_meta or not torch.equal(raw.cpu(), rounded):
            return False
        return torch.allclose(learnable_value(self, name).cpu().double(), value, rtol=1e-5, atol=0)

    def __getitem__(self, index: Any) -> Self:
        return self._rebatched(lambda kernel: Kernel.__getitem__(kernel, index)) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> Self:
        shape = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])
        return self if shape == self.batch_shape else self._rebatched(lambda kernel: Kernel.expand_batch(kernel, shape))

    def _rebatched(self, change: Callable[[Self], Self]) -> Self:
        # GPyTorch would treat `active_dims` as a batched buffer, and leave parameters sharing memory.
        stand_in = copy.deepcopy(self)
        stand_in.active_dims = None
        result = change(stand_in)
        result.active_dims = None if self.active_dims is None else self.active_dims.clone()
        for parameter in result.parameters(recurse=False):
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return result

    def extra_repr(self) -> str:
        return f"{in_words(self._structure())}\n{self._values_in_words()}"

    def _values_in_words(self) -> str:
        return in_words({name: _brief(getattr(self, name)) for name in self._learnable})

    def get_extra_state(self) -> Tensor:
        # BoTorch needs every entry of a state_dict to be a tensor.
        text = json.dumps({"format": _STATE_FORMAT, "structure": self._structure(), "drawn": self._drawn})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """It is read before anything is loaded, since a structure that differs has to stop that."""

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = f"{prefix}_extra_state"
        if key in state_dict:
            saved = json.loads(bytes(state_dict[key].to(torch.uint8).tolist()))
            if saved["format"] > _STATE_FORMAT:
                raise RuntimeError(f"{key!r} has format {saved['format']}, from a newer gp_deker. Upgrade to load it.")
            for activation in self._activations():
                if (series := activation._in_place_of) is not None:
                    saved["structure"] = {k: v.replace(series, repr(activation)) for k, v in saved["structure"].items()}
            if saved["structure"] != self._structure():
                theirs, ours = in_words(saved["structure"]), in_words(self._structure())
                raise RuntimeError(
                    f"The state was saved from a kernel with {theirs}, but this one has {ours}. Build "
                    f"the same kernel or, to reuse the values anyway, delete {key!r} and load with strict=False."
                )
            self._load_drawn({int(place): each for place, each in saved.get("drawn", {}).items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def in_words(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _brief(values: Tensor) -> str:
    """On one line, with the middle of a long list left out."""
    if not has_memory(values):
        return "..."
    array = values.detach().cpu().double().squeeze().numpy()
    text = np.array2string(array, separator=", ", threshold=12, formatter={"float": "{:.4g}".format})
    return " ".join(text.split())
