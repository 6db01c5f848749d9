"""Choosing the way to a module's Jacobians, and how many rows to take at a time."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor

from .._support.checks import is_finite
from .._support.memory import require_memory
from .._support.precision import full_precision
from .batches import Batch, layout_of, map_batch, rows_of, split_batch, tensors_in
from .calls import Calls, Tap
from .factors import Jacobian, stays_factored
from .linearization import Linearization
from .unfused import UnfusedLayers
from .ways import FirstOrder, by_batch, by_row, by_vmap

# The activations and derivatives of the rows that run together hold about this many numbers.
_NUMBERS_IN_A_RUN = 2**25
# The Jacobian of a block of rows holds at most about this many numbers, and this many gradients.
_NUMBERS_IN_A_BLOCK = 2**25
_GRADIENTS_IN_A_BLOCK = 2048
# A module that may be random is run this many times on the same rows.
_REPEATS_IN_DOUBT = 20

FREEZE_SOME = "Freeze some parameters with requires_grad_(False), or keep fewer outputs."


@dataclass
class Plan:
    """What a trial on one row shows."""

    #: The quickest first.
    ways: list[Callable[[Linearization, Batch, Mapping[str, Tap]], FirstOrder]]
    #: For the parameters that nothing but one layer reads.
    taps: Mapping[str, Tap]
    #: For one row.
    output_shape: torch.Size
    #: How many numbers a row's Jacobian holds for each output, and how many for all of them together.
    derivatives: int
    inputs: int
    #: How many more it takes to find them.
    activations: int

    @property
    def outputs(self) -> int:
        return self.output_shape.numel()

    @property
    def numbers(self) -> int:
        return self.outputs * self.derivatives + self.inputs

    @property
    def rows_in_a_block(self) -> int:
        return max(1, min(_NUMBERS_IN_A_BLOCK // self.numbers, _GRADIENTS_IN_A_BLOCK // self.outputs))


class Differentiator:
    """Gives Jacobians that are differentiable in the inputs. What comes before the trained layers keeps no graph.

    :param x: Some rows, on which the module is checked.
    """

    def __init__(self, network: Linearization, x: Batch) -> None:
        self.network = network
        self._plans: dict[object, Plan] = {}
        with self._recording():
            network.check_is_function_of_row(x)
            self._can_vmap = self._tries_vmap(map_batch(lambda each: each[:1, None].detach(), x))
            # vmap fails on random numbers too, and those may seldom change the output.
            if not self._can_vmap:
                network.check_is_function_of_row(x, _REPEATS_IN_DOUBT)

    def __call__(self, x: Batch) -> FirstOrder:
        """For a block of one row or more."""
        plan, x = self.plan(x), x if torch.is_grad_enabled() else map_batch(Tensor.detach, x)
        size = max(1, _NUMBERS_IN_A_RUN // (plan.activations + plan.numbers))
        with self._recording():
            runs = [self._run(each, plan) for each in split_batch(x, size)]
        return FirstOrder(torch.cat([run.outputs for run in runs]), Jacobian.joined([run.jacobian for run in runs]))

    def plan(self, x: Batch) -> Plan:
        if (layout := layout_of(x)) not in self._plans:
            with self._recording():
                self._plans[layout] = self._new_plan(map_batch(Tensor.detach, x))
        return self._plans[layout]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        # Without grad mode some layers, such as an LSTM, take a faster path that has no derivative.
        with full_precision(self.network.like.device), torch.inference_mode(False), torch.enable_grad():
            yield

    def _tries_vmap(self, batches: Batch) -> bool:
        try:
            with UnfusedLayers():
                torch.func.vmap(self.network)(batches)
        except RuntimeError:
            return False
        return True

    def _run(self, x: Batch, plan: Plan) -> FirstOrder:
        *quicker, last = plan.ways
        for place, way in enumerate(quicker):
            with contextlib.suppress(RuntimeError):
                result, plan.ways = way(self.network, x, plan.taps), plan.ways[place:]
                return result
        result, plan.ways = last(self.network, x, plan.taps), [last]
        return result

    def _new_plan(self, x: Batch) -> Plan:
        trained = self.network.trained_tensors
        with Calls(trained) as one:
            outputs = self.network(rows_of(x, [0]))
        with Calls(trained) as two:
            output_shape = self.network(rows_of(x, [0, 0])).shape[1:]
        # What a scripted layer reads cannot be seen from Python.
        sees_all = not any(isinstance(each, torch.jit.ScriptModule) for each in self.network.skeleton.modules())
        uses = Counter(one.uses)
        taps = {name: tap._replace(inputs=None) for name, tap in one.taps.items() if uses[name] == 1 and sees_all}
        # A branch on a batch's values may treat a row otherwise than alone. On tokens and masks, it is about padding.
        is_batchable = self._can_vmap or not any(each.is_floating_point() for each in tensors_in(x))
        ways = [by_batch] * (is_batchable and bool(taps) and taps.keys() == uses.keys()) + [by_vmap] * self._can_vmap
        factored = {name: tap for name, tap in taps.items() if ways and stays_factored(tap.positions, tap.fan_in)}
        # Results that do not grow with the rows are made of weights.
        before = max(map(operator.sub, two.sizes_before, one.sizes_before), default=0)
        after = max(0, sum(two.sizes_after) - sum(one.sizes_after))
        plan = Plan(
            [*ways, by_row],
            taps,
            output_shape,
            sum(factored[name].shape.numel() if name in factored else t.numel() for name, t in trained.items()),
            sum(tap.positions * tap.fan_in for tap in factored.values()),
            4 * before + (1 + outputs.numel()) * after + sum(tap.positions * tap.fan_in for tap in taps.values()),
        )
        like = self.network.like
        require_memory(4 * plan.numbers * like.element_size(), like.device, "The Jacobian of one row", FREEZE_SOME)
        return plan


def check_jacobian_is_finite(result: Tensor) -> Tensor:
    """:param result: Something that was computed from it."""
    if not is_finite(result):
        raise NanError(f"The module's Jacobian is not finite in {result.dtype}. Check its weights and its inputs.")
    return result
