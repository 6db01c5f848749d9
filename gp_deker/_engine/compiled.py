"""Running a recursion's stages, and their pullbacks, through ``torch.compile``, which is how an accelerator compiles.

A few layers are compiled as one piece and more of them one by one, so compile time has a bound that does not depend on
depth. Sizes are marked as unknown to the compiler, so one compilation serves every shape, sizes of 1 included.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.records import Layout, flatten, map_tensors
from .._numerics.stages import EAGER, Runner, Stage, Step, fuse
from .._support.autograd import has_memory
from .._support.caches import EqualityCache
from .._support.private_names import mark_size_unknown, trace_symbolically
from .._support.threads import GLOBAL_STATE_LOCK

# Dimensions of a flat argument: batch, rows, columns.
_STATE, _LEFT, _RIGHT = "bnm", "bn", "bm"
_EXAMPLE_SIZES = {"b": 3, "n": 5, "m": 7}
# The compiler plans for a tile like this.
_TYPICAL_SIZES = {"b": 1, "n": 512, "m": 512}
# Inductor expands an inlined value again at each use, so its default of 50 takes minutes on a chain of formulas.
_OPTIONS: dict[str, Any] = {"realize_opcount_threshold": 12}

_Flat = Callable[..., Sequence[Tensor | None]]


@dataclass(frozen=True)
class CompiledRunner(Runner):
    """Runs stages on ``batch x n x m`` tiles.

    :param on_failure: Called when a stage does not compile. If it returns, the stage runs eagerly.
    :param needs_values: Whether :meth:`finish` has to compute the kernel values, or only their graph.
    """

    on_failure: Callable[[Exception], None]
    needs_values: bool = True

    def __call__(self, stage: Stage, state: Any, left: Any, right: Any) -> Any:
        return self._run(stage, _Arguments(state, left, right), needs_values=True)

    def finish(self, steps: Sequence[Step], state: Any) -> Tensor:
        *first, last = fuse(steps)
        return self._run(last.stage, _Arguments(super().finish(first, state), last.left, last.right), self.needs_values)

    def for_backward(self, gradient: Tensor) -> Runner:
        return replace(self, needs_values=False) if has_memory(gradient) else EAGER

    def execute(self, program: "_CompiledFunction", arguments: Sequence[Tensor]) -> Sequence[Tensor | None]:
        program.prepare(arguments[0])
        if program.failure is not None:
            self.on_failure(program.failure)
        flat = (_standard(each, len(names)) for each, names in zip(arguments, program.dimensions, strict=True))
        return (program.function if program.compiled is None else program.compiled)(*flat)

    def _run(self, stage: Stage, arguments: "_Arguments", needs_values: bool) -> Any:
        compiled, inputs = _find(stage, arguments), flatten(arguments)
        outputs = iter(_RunStage.apply(self, compiled, needs_values, *inputs))
        return compiled.result_layout.fill(next(outputs) if i is None else inputs[i] for i in compiled.passed_on)


class _Arguments(NamedTuple):
    state: Any
    left: Any
    right: Any


@dataclass
class _CompiledFunction:
    """A function of flat arguments with the given dimensions, compiled at its first call."""

    function: _Flat
    dimensions: tuple[str, ...]
    compiled: _Flat | None = None
    failure: Exception | None = None

    def prepare(self, like: Tensor) -> None:
        if self.compiled is None and self.failure is None:
            try:
                with GLOBAL_STATE_LOCK:
                    self.compiled = self.compiled or self._compile(like)
            except Exception as error:
                self.failure = error

    def _compile(self, like: Tensor) -> _Flat:
        def examples() -> list[Tensor]:
            shapes = ([_EXAMPLE_SIZES[name] for name in names] for names in self.dimensions)
            return [torch.ones(shape, dtype=like.dtype, device=like.device) for shape in shapes]

        marked = examples()
        for example, names in zip(marked, self.dimensions, strict=True):
            for position, name in enumerate(names):
                mark_size_unknown(example, position, name, _TYPICAL_SIZES[name])

        # Tracing first gives each stage a graph of its own, and so its own allowance of compilations.
        with torch.inference_mode(False), torch.no_grad():
            graph = trace_symbolically(self.function, examples())
        graph.graph.eliminate_dead_code()
        graph.recompile()
        compiled = torch.compile(graph, dynamic=True, fullgraph=True, options=_OPTIONS)
        compiled(*marked)
        return compiled


class _CompiledStage:
    """A stage and its pullback as functions of flat tensors, for arguments like the given ones."""

    def __init__(self, stage: Stage, arguments: _Arguments) -> None:
        self.stage, self.layout = stage, Layout.of(arguments)
        sides = zip((_STATE, _LEFT, _RIGHT), arguments, strict=True)
        self.dimensions = tuple(names for names, record in sides for _ in flatten(record))

        # A trial on one entry shows the result's layout, and which of its tensors the stage merely passes on.
        with torch.no_grad():
            trial = map_tensors(lambda tensor: tensor[:1, :1, :1], arguments)
            result = stage(*trial)
        positions = {id(tensor): position for position, tensor in enumerate(flatten(trial))}
        self.result_layout = Layout.of(result)
        #: For each tensor of the result, the position of the argument that it is, or ``None`` if it is computed.
        self.passed_on = [positions.get(id(tensor)) for tensor in flatten(result)]

        self.forward = _CompiledFunction(self._evaluate, self.dimensions)
        cotangents = (_STATE,) * self.passed_on.count(None)
        self.pullback = _CompiledFunction(self._pull_back, self.dimensions + cotangents)

    def _evaluate(self, *arguments: Tensor) -> list[Tensor]:
        return self._apply_stage(self._broadcastable(arguments))

    def _broadcastable(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(arguments, self.dimensions, strict=False)
        return [each if names == _STATE else each.unsqueeze(-1 if names == _LEFT else -2) for each, names in pairs]

    def _apply_stage(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = flatten(self.stage(*self.layout.fill(inputs)))
        return [tensor for tensor, position in zip(result, self.passed_on, strict=True) if position is None]

    def _pull_back(self, *arguments: Tensor) -> Sequence[Tensor | None]:
        # The right rows' gradients are sums over the left rows. To take those the compiler would run the whole stage a
        # second time, so it gives one for each entry, and the caller adds them up.
        inputs = [
            (each.expand_as(arguments[0]) if names == _RIGHT else each).detach().requires_grad_()
            for each, names in zip(self._broadcastable(arguments), self.dimensions, strict=True)
        ]
        with torch.enable_grad():
            outputs = self._apply_stage(inputs)
        return torch.autograd.grad(outputs, inputs, arguments[len(inputs) :], allow_unused=True)


_STAGES = EqualityCache[_CompiledStage](size=256)


def _find(stage: Stage, arguments: _Arguments) -> _CompiledStage:
    return _STAGES.fetch((Layout.of(arguments), _context(arguments)), stage, lambda: _CompiledStage(stage, arguments))


def _context(arguments: _Arguments) -> tuple[Any, ...]:
    """``torch.compile`` would recompile for a change in any of these, and then without the unknown sizes."""
    like = flatten(arguments.state)[0]
    return (
        like.dtype,
        like.device,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )


def _standard(argument: Tensor, rank: int) -> Tensor:
    """The same values in ``rank`` dimensions and with standard strides, which a dimension of size 1 need not have."""
    batch, rows, columns = argument.shape
    size = rows * columns
    sizes, strides = (argument.shape, (size, columns, 1)) if rank == 3 else ((batch, size), (size, 1))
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
        gradients = ctx.runner.execute(ctx.stage.pullback, arguments + cotangents)
        pairs = zip(gradients, arguments, strict=True)
        return None, None, None, *(None if part is None else part.sum_to_size(like.shape) for part, like in pairs)
