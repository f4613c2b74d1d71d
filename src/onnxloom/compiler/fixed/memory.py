"""Raw memory for Numba. Kernels use no arrays, so their machine code needs nothing of Numba's runtime."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

F = TypeVar("F", bound=Callable[..., Any])
# A typed pointer, which is indexed with no check; and a record in memory.
Pointer: TypeAlias = Any
Record: TypeAlias = Any
Typed: TypeAlias = tuple[Any, Callable[..., Any]]
# Nothing may raise or allocate.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def inlined(function: F) -> F:
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def tape_kernel(function: Callable[[Pointer, Pointer], int]) -> Any:
    """Compiles a function that the tape's interpreter can call."""
    words = types.CPointer(types.int64)
    return numba.cfunc(types.int64(words, words), **_OPTIONS)(function)


def intrinsic(function: Callable[..., Typed]) -> Callable[..., Any]:
    """`function` takes Numba's typing context and the arguments' types, and gives a signature and a code writer."""
    return numba_intrinsic(prefer_literal=True)(function)


@inlined
def argument(pairs: Pointer, frame: Pointer, position: int) -> int:
    return frame[pairs[2 * position]] + pairs[2 * position + 1]


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Typed:
    """`pointer(address, np.int32)`."""
    result = types.CPointer(element.instance_type)
    return result(types.int64, element), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def record(_: Any, address: Any, dtype: Any) -> Typed:
    result = dtype.dtype
    return result(types.int64, dtype), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def registers(_: Any, count: Any) -> Typed:
    """A few local int64s, which stay in registers if the loops over them are unrolled."""

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, _args: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), count.literal_value)

    return types.CPointer(types.int64)(count), write


@intrinsic
def prefetch(_: Any, address: Any) -> Typed:
    """Asks for a line in the second-level cache."""

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        line, word = builder.inttoptr(args[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [line.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [line, word(0), word(2), word(1)])

    return types.void(types.int64), write


@intrinsic
def bits_as(_: Any, value: Any, target: Any) -> Typed:
    result = target.instance_type
    return result(value, target), lambda c, builder, _, args: builder.bitcast(args[0], c.get_value_type(result))
