"""Writing a function in LLVM's language with Python's operators, indexing and ``for``, and compiling it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import llvmlite
import torch
from llvmlite import binding, ir
from torch.torch_version import TorchVersion

from ..._support.private_names import free_passes

# llvmlite 0.44 has no pointers without a type, so each access casts this one.
INTEGER, POINTER = ir.IntType(64), ir.IntType(8).as_pointer()
_REALS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
#: A formula is one long chain of dependent operations, so a vector can span several registers that take turns.
MAX_REGISTERS = 4
# A layer that costs more has enough independent operations by itself, and wider vectors would only slow the build.
_COSTLIEST_SHORT_LAYER = 8

Operand: TypeAlias = "Value | float"


class NoLoopsHereError(RuntimeError):
    """No formula can be compiled in this process. The text has the cause and the remedy."""


def check_can_compile() -> None:
    # An installed numba holds llvmlite at a version of its own, so older ones are allowed and only go unused.
    if TorchVersion(llvmlite.__version__) < "0.44":
        raise NoLoopsHereError(
            f"Generated loops need llvmlite 0.44 or later, and this is {llvmlite.__version__}. Upgrade it, together "
            "with numba if you have that."
        )
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise NoLoopsHereError(
            "This process may not make executable memory, which generated loops need. Allow that in its sandbox."
        ) from error


def vector_size(dtype: torch.dtype, registers: int = MAX_REGISTERS) -> int:
    return registers * _register_bytes() // dtype.itemsize


def registers_for(layer_costs: Iterable[int]) -> int:
    return 1 if any(cost > _COSTLIEST_SHORT_LAYER for cost in layer_costs) else MAX_REGISTERS


@functools.cache
def _register_bytes() -> int:
    features = binding.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


class Value:
    """An integer, a real number or a truth value, or a vector of them. An operator on it writes an instruction.

    Sums with 0, products with 0 or 1, and ``x - x`` write nothing, which drops the terms that only carry a gradient.
    """

    def __init__(self, code: "Code", value: ir.Value, constant: float | None = None) -> None:
        self.code, self.ir, self.constant = code, value, constant
        self.is_real = not isinstance(getattr(value.type, "element", value.type), ir.IntType)

    def __add__(self, other: Operand) -> "Value":
        other = self.like(other)
        return self if other.constant == 0 else other if self.constant == 0 else self._apply("add", other)

    def __sub__(self, other: Operand) -> "Value":
        other = self.like(other)
        return self if other.constant == 0 else self.like(0) if other is self else self._apply("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        other = self.like(other)
        if self.constant == 0 or other.constant == 1:
            return self
        return other if other.constant == 0 or self.constant == 1 else self._apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply("div", self.like(other))

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> "Value":
        return self.code.write("sdiv", self, self.like(other))

    def __mod__(self, other: Operand) -> "Value":
        return self.code.write("srem", self, self.like(other))

    def __neg__(self) -> "Value":
        return self.code.write("fneg", self)

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __and__(self, other: "Value") -> "Value":
        return self.code.write("and_", self, other)

    def __or__(self, other: "Value") -> "Value":
        return self.code.write("or_", self, other)

    def __invert__(self) -> "Value":
        return self.code.write("not_", self)

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def compare(self, relation: str, other: Operand) -> "Value":
        """As in torch, only ``"!="`` holds for a NaN."""
        real = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        return self.code.write(real if self.is_real else "icmp_signed", relation, self, self.like(other))

    def where(self, if_true: Operand, if_false: Operand) -> "Value":
        """Choose by this truth value. Two plain numbers give a vector of reals."""
        model = next((each for each in (if_true, if_false) if isinstance(each, Value)), self.code.vector(0))
        return self.code.write("select", self, model.like(if_true), model.like(if_false))

    def at_most(self, limit: Operand) -> "Value":
        return (self > limit).where(limit, self)

    def at_least(self, limit: Operand) -> "Value":
        return (self < limit).where(limit, self)

    def any(self) -> "Value":
        return self.code.write("bitcast", self, ir.IntType(self.ir.type.count)).compare("!=", 0)

    def sum(self) -> "Value":
        """Over the vector, by halves, which is a fixed order."""
        total = self
        while (size := total.ir.type.count // 2) > 0:
            total = total._pick(range(size)) + total._pick(range(size, 2 * size))
        return self.code.write("extract_element", total, INTEGER(0))

    def spread(self) -> "Value":
        """A vector with this number in every place."""
        return self.code.write("insert_element", self.code.vector(0), self, INTEGER(0))._pick([0] * self.code.size)

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """One of LLVM's own functions of vectors of reals."""
        return self.code.call(
            f"llvm.{name}.v{self.code.size}f{8 * self.code.dtype.itemsize}", self.ir.type, [self, *others]
        )

    def like(self, other: Operand) -> "Value":
        """A plain number as a constant of this value's type."""
        if isinstance(other, Value):
            return other
        return self.code.constant(self.ir.type, float(other) if self.is_real else int(other))

    def _apply(self, operation: str, other: "Value") -> "Value":
        if not self.is_real:
            return self.code.write(operation, self, other)
        # A product and a sum may be fused. Nothing is reordered, since the formulas are arranged against cancellation.
        return self.code.write(f"f{operation}", self, other, flags=("contract",))

    def _pick(self, places: Sequence[int]) -> "Value":
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(places)), list(places))
        return self.code.write("shuffle_vector", self, self, mask)


class Array:
    """Memory that is indexed in elements. ``item`` is what one access moves, by default one element."""

    def __init__(self, pointer: Value, element: ir.Type, item: ir.Type | None = None) -> None:
        self.pointer, self._code, self._element, self._item = pointer, pointer.code, element, item or element

    @classmethod
    def at(cls, address: Value, element: ir.Type) -> "Array":
        return cls(address.code.write("inttoptr", address, POINTER), element)

    def starting_at(self, index: Operand) -> "Array":
        index = index if isinstance(index, Value) else self._code.integer(index)
        pointer = self._code.write("gep", self.pointer_to(self._element), [index.ir])
        return Array(self._code.write("bitcast", pointer, POINTER), self._element, self._item)

    def pointer_to(self, kind: ir.Type) -> Value:
        return self._code.write("bitcast", self.pointer, kind.as_pointer())

    def prefetch(self) -> None:
        """Start to load the first item into the cache. It need not exist."""
        for_reading, keep_near, as_data = (Value(self._code, ir.IntType(32)(flag)) for flag in (0, 3, 1))
        self._code.call("llvm.prefetch.p0i8", ir.VoidType(), [self.pointer, for_reading, keep_near, as_data])

    def __getitem__(self, index: Operand) -> Value:
        return self._code.write("load", self.starting_at(index).pointer_to(self._item), align=4)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        item = value.ir if isinstance(value, Value) else self._item(value)
        self._code.builder.store(item, self.starting_at(index).pointer_to(self._item).ir, align=4)


class Code:
    """A function that returns nothing, while it is being written."""

    def __init__(self, dtype: torch.dtype, parameters: Sequence[ir.Type], registers: int = MAX_REGISTERS) -> None:
        self.dtype, self.real, self.size = dtype, _REALS[dtype], vector_size(dtype, registers)
        self.vector_type = ir.VectorType(self.real, self.size)
        self._function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "loop")
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        for argument in self._function.args:
            # No two pointers reach the same numbers, so what a loop only reads can be read once before it.
            if argument.type == POINTER:
                argument.add_attribute("noalias")
        self._after_loop: ir.Block | None = None
        self.arguments = [Value(self, argument) for argument in self._function.args]
        self.constant = functools.cache(lambda kind, number: Value(self, kind(number), number))

    def integer(self, number: float) -> Value:
        return self.constant(INTEGER, int(number))

    def vector(self, number: float) -> Value:
        return self.constant(self.vector_type, float(number))

    def write(self, instruction: str, *arguments: Any, **options: Any) -> Value:
        plain = (each.ir if isinstance(each, Value) else each for each in arguments)
        return Value(self, getattr(self.builder, instruction)(*plain, **options))

    def call(self, name: str, result: ir.Type, arguments: Sequence[Value]) -> Value:
        module, kind = self._function.module, ir.FunctionType(result, [each.ir.type for each in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.write("call", function, [each.ir for each in arguments])

    def call_address(self, address: Value, arguments: Sequence[Value]) -> None:
        kind = ir.FunctionType(ir.VoidType(), [each.ir.type for each in arguments])
        self.write("call", self.write("inttoptr", address, kind.as_pointer()), [each.ir for each in arguments])

    def variable(self, start: Value) -> Array:
        """An array of one item, for what a loop changes."""
        block = self.builder.block
        self.builder.position_at_start(self._function.entry_basic_block)
        variable = Array(self.write("alloca", start.ir.type), start.ir.type)
        self.builder.position_at_end(block)
        variable[0] = start
        return variable

    def range(self, stop: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        """Python runs the body once, which writes a loop with that body."""
        index = self.variable(self.integer(0) + start)
        test, body, after = (self._function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch((index[0] < stop).ir, body, after)
        self.builder.position_at_end(body)
        outer, self._after_loop = self._after_loop, after
        yield index[0]
        self._after_loop = outer
        index[0] += step
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def break_unless(self, condition: Value) -> None:
        onward = self._function.append_basic_block()
        self.builder.cbranch(condition.ir, onward, self._after_loop)
        self.builder.position_at_end(onward)

    def only_if(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    def compile(self) -> "Address":
        self.builder.ret_void()
        return _compile(str(self._function.module))


class Address(int):
    """Of machine code or of a table, which is freed with this object. Whoever copies the number must keep it too."""

    owner: object

    def __new__(cls, address: int, owner: object) -> "Address":
        self = super().__new__(cls, address)
        self.owner = owner
        return self


@functools.lru_cache(maxsize=128)
def _compile(source: str) -> Address:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    machine = binding.Target.from_default_triple().create_target_machine(**host, jit=True)
    module, options = binding.parse_assembly(source), binding.create_pipeline_tuning_options(speed_level=2)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    (manager := passes.getModulePassManager()).run(module, passes)
    free_passes(manager)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Address(engine.get_function_address("loop"), engine)
