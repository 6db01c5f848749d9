"""Running a recursion's stages, and their pullbacks, through ``torch.compile``.

A stage is one layer, or all of a few, so compile time has a bound that does not depend on depth. Sizes are marked as
unknown to the compiler, so one compilation serves every shape, sizes of 1 included.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.decorators import mark_unbacked
from torch.fx.experimental.proxy_tensor import make_fx

from .._recursions.interface import Runner, Stage, Tensors, regroup
from .arctangent import atan2

# Dimensions of a flat argument: batch, rows, columns.
_STATE, _LEFT, _RIGHT = "bnm", "bn", "bm"
_EXAMPLE_SIZES = {"b": 3, "n": 5, "m": 7}
# The compiler plans its threads and vectors for a tile like this.
_TYPICAL_SIZES = {"b": 1, "n": 512, "m": 512}
_OPTIONS: dict[str, Any] = {
    # Inductor expands an inlined value again at each use, so its default of 50 takes minutes on a chain of formulas.
    "realize_opcount_threshold": 3,
    # Fused multiply-add rounds once where the eager path rounds twice.
    "cpp.enable_floating_point_contract_flag": "fast",
    # The guards of torch.compile have already checked the shapes.
    "size_asserts": False,
}
# A pullback reuses so many values that this would split it into dozens of loops over memory.
_PULLBACK_OPTIONS = _OPTIONS | {
    "realize_opcount_threshold": 12,
    "realize_reads_threshold": 99,
    "max_fusion_size": 999,
    "cpp.max_horizontal_fusion_size": 999,
}

_Flat = Callable[..., Sequence[Tensor | None]]


@dataclass
class _Program:
    """A function of flat arguments with the given dimensions, compiled at its first call."""

    function: _Flat
    layout: tuple[str, ...]
    options: dict[str, Any]
    compiled: _Flat | None = None
    failure: Exception | None = None

    def prepare(self, like: Tensor) -> None:
        if self.compiled is None and self.failure is None:
            try:
                self.compiled = self._compile(like)
            except Exception as error:
                self.failure = error

    def _compile(self, like: Tensor) -> _Flat:
        def examples() -> list[Tensor]:
            shapes = ([_EXAMPLE_SIZES[name] for name in dimensions] for dimensions in self.layout)
            return [torch.ones(shape, dtype=like.dtype, device=like.device) for shape in shapes]

        # Tracing first gives each stage a graph of its own, and so its own allowance of compilations.
        replacements = {torch.ops.aten.atan2.default: atan2} if like.device.type == "cpu" else {}
        with torch.inference_mode(False), torch.no_grad():
            graph = make_fx(self.function, replacements, tracing_mode="symbolic")(*examples())
        graph.graph.eliminate_dead_code()
        graph.recompile()

        compiled = torch.compile(graph, dynamic=True, fullgraph=True, options=self.options)
        marked = examples()
        for example, dimensions in zip(marked, self.layout, strict=True):
            for position, name in enumerate(dimensions):
                mark_unbacked(example, position, hint_override=_TYPICAL_SIZES[name], shape_id=name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            compiled(*marked)
        return compiled


@dataclass
class _CompiledStage:
    """A stage and its pullback, for one layout of arguments in one numerical context."""

    stage: Stage
    layout: tuple[str, ...]
    context: tuple[Any, ...]
    pullbacks: dict[int, _Program] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.forward = _Program(self._evaluate, self.layout, _OPTIONS)

    def pullback(self, outputs: int) -> _Program:
        if outputs not in self.pullbacks:
            self.pullbacks[outputs] = _Program(self._pull_back, self.layout + (_STATE,) * outputs, _PULLBACK_OPTIONS)
        return self.pullbacks[outputs]

    def _evaluate(self, *arguments: Tensor) -> Tensors:
        return self._apply_stage(self._unflatten(arguments))

    def _unflatten(self, arguments: Tensors) -> list[Tensor]:
        pairs = zip(arguments, self.layout, strict=False)
        return [each if names == _STATE else each.unsqueeze(-1 if names == _LEFT else -2) for each, names in pairs]

    def _apply_stage(self, inputs: Sequence[Tensor]) -> Tensors:
        return self.stage(*regroup(inputs, map(self.layout.count, (_STATE, _LEFT, _RIGHT))))

    def _pull_back(self, *arguments: Tensor) -> Sequence[Tensor | None]:
        # Sums down the columns would need a second loop that repeats the whole stage, so they are left to the caller.
        inputs = [
            (each.expand_as(arguments[0]) if names == _RIGHT else each).detach().requires_grad_()
            for each, names in zip(self._unflatten(arguments), self.layout, strict=True)
        ]
        with torch.enable_grad():
            outputs = self._apply_stage(inputs)
        return torch.autograd.grad(outputs, inputs, arguments[len(self.layout) :], allow_unused=True)


# A list, since a user's activation need not be hashable.
_STAGES: list[_CompiledStage] = []


@dataclass(frozen=True)
class CompiledRunner(Runner):
    """Runs stages on ``batch x n x m`` tiles.

    :param on_failure: Called when a stage does not compile. If it returns, the stage runs eagerly.
    """

    on_failure: Callable[[Exception], None]
    needs_values: bool = True
    compiles = True

    def __call__(self, stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        return _RunStage.apply(self, _find(stage, state, left, right), True, *state, *left, *right)

    def last(self, stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> Tensor:
        return _RunStage.apply(self, _find(stage, state, left, right), self.needs_values, *state, *left, *right)[0]

    def for_gradients(self) -> Runner:
        return replace(self, needs_values=False)

    def execute(self, program: _Program, arguments: Sequence[Tensor]) -> Sequence[Tensor | None]:
        program.prepare(arguments[0])
        if program.failure is not None:
            self.on_failure(program.failure)
        flat = (_flatten(argument, len(names)) for argument, names in zip(arguments, program.layout, strict=True))
        return (program.function if program.compiled is None else program.compiled)(*flat)


def _find(stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> _CompiledStage:
    layout, like = (_STATE,) * len(state) + (_LEFT,) * len(left) + (_RIGHT,) * len(right), state[0]
    # torch.compile would recompile for a change in any of these, and then without the unknown sizes.
    context = (
        like.dtype,
        like.device,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    for known in _STAGES:
        if known.layout == layout and known.context == context and known.stage == stage:
            return known
    _STAGES.append(_CompiledStage(stage, layout, context))
    return _STAGES[-1]


def _flatten(argument: Tensor, rank: int) -> Tensor:
    """The same values with the standard strides, which a dimension of size 1 need not have."""
    shape = argument.shape
    batch, size = shape[0], shape[1] * shape[2]
    sizes, strides = (shape, (size, shape[2], 1)) if rank == 3 else ((batch, size), (size, 1))
    return argument.contiguous().as_strided(sizes, strides).detach()


class _RunStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: CompiledRunner, stage: _CompiledStage, needs_values: bool, *arguments: Tensor) -> Any:
        ctx.runner, ctx.stage = runner, stage
        ctx.save_for_backward(*arguments)
        if not needs_values:
            return (arguments[0].new_zeros(()).expand_as(arguments[0]),)
        return tuple(runner.execute(stage.forward, arguments))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        arguments = ctx.saved_tensors
        gradients = ctx.runner.execute(ctx.stage.pullback(len(cotangents)), arguments + cotangents)
        pairs = zip(gradients, arguments, strict=True)
        return None, None, None, *(None if part is None else part.sum_to_size(like.shape) for part, like in pairs)
