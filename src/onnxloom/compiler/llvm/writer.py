"""Writes one LLVM function as text: its memory accesses, variables and control flow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeAlias

from blake3 import blake3

from onnxloom.compiler.llvm.values import (
    BOOL,
    INT64,
    POINTER,
    UINT8,
    Value,
    ValueOrNumber,
    literal_text,
    type_name,
    type_suffix,
)
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

Integer: TypeAlias = Value | int


class LlvmModule(NamedTuple):
    """LLVM text, and those of its functions that others may call."""

    target: Target
    text: str
    exported: tuple[str, ...]

    def symbol(self, function: str) -> str:
        return f"{function}_{blake3(self.text.encode()).hexdigest(8)}"


class Code(NamedTuple):
    """A function. It becomes machine code only when an executable is linked."""

    module: LlvmModule
    function: str

    @property
    def symbol(self) -> str:
        return self.module.symbol(self.function)


def compile_together(writers: Sequence["Writer"], exported: Sequence[str]) -> tuple[Code, ...]:
    declarations = {name: line for writer in writers for name, line in writer._declarations.items()}
    text = "".join((*(writer._definition() for writer in writers), *declarations.values()))
    return tuple(Code(LlvmModule(writers[0].target, text, tuple(exported)), name) for name in exported)


class _BlockScope(NamedTuple):
    """The body of a loop or of a branch. A loop has a `preheader`: the line that takes its invariants.

    `known` has the results of the instructions that dominate the rest of the scope.
    """

    preheader: int | None
    known: dict[str, Value]


class Writer:
    """Every function returns an int64, and no access assumes alignment.

    In memory a boolean is a byte, and a pointer is an 8-byte word whatever its size.
    """

    def __init__(self, target: Target, name: str, parameters: Sequence[DType]) -> None:
        self.target = target
        self.name = name
        self.attributes = "nounwind"
        self._numbers = count()
        self.parameters = [Value(self, self._fresh("%p"), dtype) for dtype in parameters]
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._scopes = [_BlockScope(None, {})]
        self._declarations: dict[str, str] = {}

    def _definition(self) -> str:
        signature = ", ".join(map(str, self.parameters))
        body = "\n".join((*self._allocations, *self._lines))
        return f"define i64 @{self.name}({signature}) {self.attributes} {{\n{body}\nunreachable\n}}\n"

    def compile(self, *helpers: "Writer") -> Code:
        """`helpers` define the functions that it calls."""
        return compile_together([self, *helpers], [self.name])[0]

    def _fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def assign(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        value = Value(self, self._fresh("%v"), dtype, lanes, len(self._lines))
        self._lines.append(f"{value.name} = {instruction}")
        return value

    def compute(self, instruction: str, dtype: DType, lanes: int, first: Value, *others: Value) -> Value:
        """Writes a pure instruction, with common subexpression elimination and loop-invariant code motion.

        llvmlite offers LLVM's passes for those only within its whole pipeline.
        """
        newest = first.line
        for operand in others:
            newest = max(newest, operand.line)
        enclosing = self._scopes[0].known
        for preheader, known in self._scopes:
            value = known.get(instruction)
            if value is not None and value.dtype == dtype:
                return value
            if preheader is not None and newest <= preheader:
                value = Value(self, self._fresh("%v"), dtype, lanes, preheader)
                self._lines[preheader] += f"\n{value.name} = {instruction}"
                break
            enclosing = known
        else:
            value = self.assign(instruction, dtype, lanes)
        enclosing[instruction] = value
        return value

    def constant(self, number: float, dtype: DType) -> Value:
        return Value(self, literal_text(number, dtype), dtype)

    def integer(self, number: Integer) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INT64)

    def vector(self, numbers: Sequence[int], dtype: DType) -> Value:
        element = type_name(dtype)
        items = ", ".join([f"{element} {number}" for number in numbers])
        return Value(self, f"<{items}>", dtype, len(numbers))

    def call(self, function: str | Value, arguments: Sequence[Value], dtype: DType = INT64, lanes: int = 1) -> Value:
        target = function.name if isinstance(function, Value) else f"@{function}"
        result = type_name(dtype, lanes)
        if target.startswith("@llvm."):
            self._declare(result, target, arguments)
        return self.assign(f"call {result} {target}({', '.join(map(str, arguments))})", dtype, lanes)

    def evaluate(self, intrinsic: str, arguments: Sequence[Value], dtype: DType, lanes: int) -> Value:
        """Calls a pure intrinsic."""
        result = type_name(dtype, lanes)
        self._declare(result, f"@{intrinsic}", arguments)
        return self.compute(f"call {result} @{intrinsic}({', '.join(map(str, arguments))})", dtype, lanes, *arguments)

    def call_void(self, intrinsic: str, arguments: Sequence[Value]) -> None:
        self._declare("void", f"@{intrinsic}", arguments)
        self._lines.append(f"call void @{intrinsic}({', '.join(map(str, arguments))})")

    def _declare(self, result: str, target: str, arguments: Sequence[Value]) -> None:
        self._declarations[target] = f"declare {result} {target}({', '.join(a.type for a in arguments)})\n"

    def checked(self, operation: str, a: Value, b: Value) -> tuple[Value, Value]:
        """The result of "sadd" or "smul" on int64s, and whether it overflowed."""
        name = f"@llvm.{operation}.with.overflow.i64"
        kind = "{i64, i1}"
        self._declare(kind, name, (a, b))
        pair = self.assign(f"call {kind} {name}({a}, {b})", INT64).name
        return self.assign(f"extractvalue {kind} {pair}, 0", INT64), self.assign(f"extractvalue {kind} {pair}, 1", BOOL)

    def pointer(self, address: Value) -> Value:
        return self.assign(f"inttoptr {address} to ptr", POINTER)

    def element(self, base: Value, dtype: DType, index: Integer) -> Value:
        """A pointer to one element, or a vector of pointers if `index` is a vector."""
        position = self.integer(index)
        if position.name == "0":
            return base
        instruction = f"getelementptr {type_name(self._memory_dtype(dtype))}, {base.text}, {position.text}"
        return self.compute(instruction, POINTER, position.lanes, base, position)

    def load(self, base: Value, dtype: DType, index: Integer = 0, lanes: int = 1, mask: Value | None = None) -> Value:
        """`lanes` neighbours from `index` on, or one element for each lane of `index`. Masked lanes are zero."""
        pointer = self.element(base, dtype, index)
        stored = self._memory_dtype(dtype)
        if pointer.lanes == 1 and (mask is None or lanes == 1):
            return self.assign(f"load {type_name(stored, lanes)}, {pointer}, align 1", stored, lanes).cast(dtype)
        kind = "load" if pointer.lanes == 1 else "gather"
        name = f"llvm.masked.{kind}.{_suffixes(stored, lanes, pointer)}"
        arguments = [pointer, self._mask(mask, lanes), self.constant(0, stored).splat(lanes)]
        return self.call(name, arguments, stored, lanes).cast(dtype)

    def store(self, value: Value, base: Value, index: Integer = 0, mask: Value | None = None) -> None:
        pointer = self.element(base, value.dtype, index)
        stored = value.cast(self._memory_dtype(value.dtype))
        if pointer.lanes == 1 and (mask is None or value.lanes == 1):
            self._lines.append(f"store {stored}, {pointer}, align 1")
            return
        kind = "store" if pointer.lanes == 1 else "scatter"
        name = f"llvm.masked.{kind}.{_suffixes(stored.dtype, value.lanes, pointer)}"
        self.call_void(name, [stored, pointer, self._mask(mask, value.lanes)])

    def _memory_dtype(self, dtype: DType) -> DType:
        if dtype == BOOL:
            return UINT8
        if dtype == POINTER and self.target.abilities.pointer_bytes != INT64.itemsize:
            return INT64
        return dtype

    def prefetch(self, base: Value, dtype: DType, index: Integer, level: int = 2) -> None:
        """Asks for an element in the cache of that level. Any address will do."""
        if not self.target.abilities.has_prefetch:
            return
        self._declarations["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)\n"
        pointer = self.element(base, dtype, index)
        self._lines.append(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 {4 - level}, i32 1)")

    def atomic_add(self, base: Value, index: Integer, amount: Integer) -> Value:
        """Adds to an int64 that threads share, and gives what it held."""
        return self.assign(f"atomicrmw add {self.element(base, INT64, index)}, {self.integer(amount)} acq_rel", INT64)

    def atomic_load(self, base: Value, index: int) -> Value:
        return self.assign(f"load atomic i64, {self.element(base, INT64, index)} acquire, align 8", INT64)

    def atomic_store(self, value: Integer, base: Value, index: int) -> None:
        """A thread that loads it atomically also sees all that was stored before."""
        self._lines.append(f"store atomic {self.integer(value)}, {self.element(base, INT64, index)} release, align 8")

    def compare_exchange(self, base: Value, index: int, old: Integer, new: Integer) -> Value:
        """Whether the int64 still held `old`, and so now holds `new`."""
        operands = f"{self.element(base, INT64, index)}, {self.integer(old)}, {self.integer(new)}"
        pair = self.assign(f"cmpxchg {operands} acq_rel acquire", INT64)
        return self.assign(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return mask or self.constant(1, BOOL).splat(lanes)

    def scratch(self, dtype: DType, size: int, *, in_memory: bool = False) -> Value:
        """Memory on the stack. LLVM moves what it can of it to registers, unless it must stay `in_memory`."""
        pointer = Value(self, self._fresh("%s"), POINTER)
        element = type_name(self._memory_dtype(dtype))
        self._allocations.append(f"{pointer.name} = alloca [{size} x {element}], align 64")
        if in_memory and self.target.abilities.has_inline_assembly:
            self._lines.append(f'call void asm sideeffect "", "r"({pointer})')
        return pointer

    def variable(self, initial: Value) -> "Variable":
        variable = Variable(self, self._fresh("%s"), initial.dtype, initial.lanes)
        self._allocations.append(f"{variable.name} = alloca {initial.type}")
        variable.set(initial)
        return variable

    def ret(self, result: Integer) -> None:
        self._lines += [f"ret {self.integer(result)}", f"{self._fresh('after')}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, end = self._fresh("then"), self._fresh("end")
        self._lines += [f"br {condition}, label %{then}, label %{end}", f"{then}:"]
        self._scopes.append(_BlockScope(None, {}))
        yield
        self._scopes.pop()
        self._lines += [f"br label %{end}", f"{end}:"]

    def switch(self, number: Value, cases: Sequence[int]) -> Iterator[int]:
        """What is written while it gives a case runs if `number` is that one."""
        labels, end = {case: self._fresh("case") for case in cases}, self._fresh("end")
        table = " ".join(f"{self.constant(case, number.dtype)}, label %{label}" for case, label in labels.items())
        self._lines.append(f"switch {number}, label %{end} [{table}]")
        for case, label in labels.items():
            self._lines.append(f"{label}:")
            self._scopes.append(_BlockScope(None, {}))
            yield case
            self._scopes.pop()
            self._lines.append(f"br label %{end}")
        self._lines.append(f"{end}:")

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.when(condition()), self._do_while(condition):
            yield

    @contextmanager
    def _do_while(self, goes_on: Callable[[], Value]) -> Iterator[None]:
        top, end = self._fresh("top"), self._fresh("end")
        self._scopes.append(_BlockScope(len(self._lines), {}))
        self._lines += ["", f"br label %{top}", f"{top}:"]
        yield
        condition = goes_on()
        self._lines += [f"br {condition}, label %{top}, label %{end}", f"{end}:"]
        self._scopes.pop()

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Integer]:
        """A counted loop. One that is known to run once is left out, and one that is known to run has no entry test."""
        known_turns = len(range(start, stop, step)) if isinstance(start, int) and isinstance(stop, int) else 0
        if known_turns == 1:
            yield start
            return
        first = self.integer(start)
        counter = self.variable(first)
        entry_test = nullcontext() if known_turns else self.when(first < stop)
        with entry_test, self._do_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(self.assign(f"add nsw {index}, {step}", INT64))


@dataclass(frozen=True, slots=True)
class Variable:
    """A local that LLVM keeps in a register."""

    writer: Writer
    name: str
    dtype: DType
    lanes: int

    def get(self) -> Value:
        return self.writer.assign(f"load {type_name(self.dtype, self.lanes)}, ptr {self.name}", self.dtype, self.lanes)

    def set(self, value: ValueOrNumber) -> None:
        value = value if isinstance(value, Value) else self.writer.constant(value, self.dtype)
        self.writer._lines.append(f"store {value.splat(self.lanes).text}, ptr {self.name}")


def _suffixes(dtype: DType, lanes: int, pointer: Value) -> str:
    return f"{type_suffix(dtype, lanes)}.{type_suffix(POINTER, pointer.lanes)}"
