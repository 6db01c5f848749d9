"""Running a module's ``forward`` on stand-ins for its tensors, which gives the module's description."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._support.checks import Train
from ..._support.private_names import forget_backward_hooks
from ...activations import Activation
from ..description import Description
from .calls import Call
from .dispatch import meaning_of
from .draws import check_own_memory
from .places import ROWS
from .probe import NeutralCalls, Probe
from .refusals import CHANGES_A_PART, NoLimitError, Scope, check_layer, check_layer_count, check_positions
from .rules import Parameters, Rules
from .stand_in import StandIn
from .symbols import Content, Symbol, overwrite


class Reading(NamedTuple):
    description: Description
    #: For each of the description's layers of weights.
    parameters: list[Parameters]
    #: Why the description's tangent kernel would not be the module's, for each kind of training where it would not.
    tangent_refusals: dict[Train, str]


@torch.inference_mode(False)
@torch.enable_grad()
def read_module(module: nn.Module, input_shape: tuple[int, ...]) -> Reading:
    """As at prediction. The module is not changed."""
    check_layer_count(module)
    probe = Probe(module, input_shape)
    reader = _Reader(module, probe, input_shape)
    output = reader.run()
    description, places = reader.finish(output)
    check_positions(description)
    layers = [reader.rules.parameters[place] for place in places if place in reader.rules.parameters]
    tangent_refusals = probe.compare(output.tensor, readout=layers[-1])
    parameters = [Parameters(*map(probe.original, each)) for each in layers]
    check_own_memory(description, parameters)
    return Reading(description, parameters, tangent_refusals)


class _Reader:
    def __init__(self, module: nn.Module, probe: Probe, input_shape: tuple[int, ...]) -> None:
        self._probe, self._input_shape = probe, input_shape
        # After an error, the last is the one that raised it.
        self._scopes = [Scope("", type(module))]
        self._module = probe.new_module()
        dtype = torch.float64 if all(each.dtype == torch.float64 for each in module.parameters()) else torch.float32
        self.rules = Rules(probe.rows[:ROWS], self._scopes[0], self._module, dtype)
        for (name, layer), original in zip(self._module.named_modules(), module.modules(), strict=True):
            # A scripted module has switched its own methods for this off.
            nn.Module.register_forward_pre_hook(layer, partial(self._enter, name), prepend=True)
            nn.Module.register_forward_hook(layer, self._leave)
            forget_backward_hooks(layer)
            # Reading the steps of an activation of ours would lose its moments and its settings.
            own = {name: value for name, value in vars(original).items() if isinstance(value, Activation)}
            vars(layer).update({name: partial(self._activate, activation) for name, activation in own.items()})

    def run(self) -> StandIn:
        rows = self._probe.rows[:ROWS].clone()
        numbers = torch.arange(rows.numel(), device="cpu").view_as(rows)
        try:
            with NeutralCalls():
                output = self._module(StandIn(self._read, self.rules.value(None, numbers), rows))
            if not isinstance(output, StandIn):
                raise NoLimitError("does not return one tensor that depends on its input. Wrap it in one that does.")
        except NoLimitError as error:
            raise self._scopes[-1].refusal(error) from None
        except _RefusedError as error:
            raise error.args[0] from None
        except Exception as error:
            raise self._scopes[-1].refusal(
                f"cannot be followed ({type(error).__name__}: {error}). Write forward with one input, and with torch's "
                "functions alone, or list the layers in an nn.Sequential."
            ) from error
        return output

    def finish(self, output: StandIn) -> tuple[Description, list[int]]:
        if isinstance(output.meaning, ValueError):
            raise output.meaning
        self.rules.scope = self._scopes[0]
        try:
            return self.rules.finish(self.rules.output(output.meaning))
        except NoLimitError as error:
            raise self.rules.scope.refusal(error) from None

    def _enter(self, name: str, layer: nn.Module, inputs: object) -> None:
        self._scopes.append(Scope(name, type(layer)))
        check_layer(layer)

    def _leave(self, *_: object) -> None:
        self._scopes.pop()

    def _activate(self, activation: Activation, z: StandIn) -> Any:
        return self._read(Call(activation, (z,), {}))

    # The module may have turned gradients off. The reading takes no notice, and the probe then shows the difference.
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _read(self, call: Call) -> Any:
        if not all(map(self._probe.holds, call.operands(nn.Parameter))):
            raise NoLimitError("uses a parameter that the module does not hold. Make its layer an attribute.")
        operands = call.operands(StandIn)
        if call.tells_shape or (call.is_neutral and call.subject is not operands[0]):
            return self._on_tensors(call).run_neutrally()
        meaning = self._meaning_of(call, operands)
        if isinstance(meaning, ValueError) and call.is_in_place:
            raise _RefusedError(meaning)
        if call.weight is not None:
            self._probe.fill_if_blank(call.weight)
        try:
            with self._probe.saving():
                tensor = self._on_tensors(call).run_neutrally()
        except Exception as error:
            raise _RefusedError(meaning if isinstance(meaning, ValueError) else self._misfit(error)) from error
        if isinstance(meaning, ValueError):
            if not isinstance(tensor, Tensor):
                raise _RefusedError(meaning)
            return StandIn(self._read, meaning, tensor)
        if isinstance(meaning, tuple):
            return type(tensor)([*map(partial(self._result, call, operands[0]), meaning, tensor)])
        return self._result(call, operands[0], meaning, tensor)

    def _on_tensors(self, call: Call) -> Call:
        def without_history(tensor: Tensor) -> Tensor:
            """Whatever else the module computes from its parameters, the reading takes for a constant."""
            is_known = isinstance(tensor, nn.Parameter) or any(tensor is each for each in self.rules.derived)
            return tensor if is_known else tensor.detach()

        return call.replaced(Tensor, without_history).replaced(StandIn, lambda each: each.tensor)

    def _meaning_of(self, call: Call, operands: list[StandIn]) -> Symbol | tuple[Symbol, ...] | ValueError:
        for each in operands:
            if isinstance(each.meaning, ValueError):
                return each.meaning
        self.rules.scope = self._scopes[-1]
        try:
            with torch.no_grad():
                return meaning_of(call.replaced(StandIn, lambda each: each.meaning), self.rules)
        except NoLimitError as error:
            return self.rules.scope.refusal(error)
        except (RuntimeError, IndexError, TypeError, AssertionError) as error:
            return self._misfit(error)

    def _result(self, call: Call, first: StandIn, meaning: Symbol, tensor: Tensor) -> StandIn:
        assert isinstance(first.meaning, Symbol)
        if call.is_in_place and not call.is_neutral and meaning.content is not first.meaning.content:
            if overwrite(first.meaning, meaning):
                if call.is_augmented:
                    first.tensor.copy_(tensor)
                return first
            # After h += branch, it usually matters only what h is. If not, the probe shows that.
            if not call.is_augmented:
                raise NoLimitError(CHANGES_A_PART)
        if call.weight is not None:
            self._probe.note_layer(call.weight, self._scopes[-1], meaning.numbers, tensor)
        # The value and the tensor must agree on whether they are views, or a later change in place would part them.
        is_view = tensor.untyped_storage().data_ptr() == first.tensor.untyped_storage().data_ptr()
        if not (is_view and meaning.content is first.meaning.content):
            meaning = Symbol(Content(**vars(meaning.content)), meaning.numbers)
            tensor = tensor.clone() if is_view else tensor
        return StandIn(self._read, meaning, tensor)

    def _misfit(self, error: Exception) -> ValueError:
        refusal = self._scopes[-1].refusal(
            f"fails on inputs of shape {self._input_shape} ({error}). Check input_shape."
        )
        refusal.__cause__ = error
        return refusal


class _RefusedError(Exception):
    """Carries a finished refusal out of the module's own code."""
