"""An executable as plain data. It holds no address, so it can be saved, shipped and made for another machine."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from onnxloom.errors import node_text
from onnxloom.values import DType, Tensor


class Origin(NamedTuple):
    """The node of the model that a step stands for."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return node_text(self.op_type, self.name, self.outputs)


class Section(NamedTuple):
    """The calls of one statement, which write as many bytes as the register `written` says.

    `parent` has the section of the If or Loop around it, and the attribute that holds it. That is empty in a loop
    that is timed as a whole.
    """

    nodes: tuple[Origin, ...]
    label: str
    written: int
    parent: tuple[int, str] | None


class Requirement(NamedTuple):
    """What a guard needs, in words. If it `may_be_guess`, feeds that fail it may still be valid."""

    text: str
    may_be_guess: bool


class LateOutput(NamedTuple):
    """Registers: two that add up to its address, that of its rank, and the one before which its sizes end."""

    base: int
    offset: int
    rank: int
    sizes_end: int


class NativeCall(NamedTuple):
    """One native call. It reads `n_read` inputs, and only the shapes of the others. Its last outputs are `late`."""

    tape: Tensor
    n_read: int
    output_dtypes: tuple[DType, ...]
    late: tuple[LateOutput, ...]
    guards: tuple[Requirement, ...]
    sections: tuple[Section, ...]


class TextCodes(NamedTuple):
    """For each input, the places of its strings among `words`, or -1. `function` is a place in the table."""

    function: int
    words: Tensor


class Labels(NamedTuple):
    """The strings that codes stand for."""

    words: Tensor


class ZipMap(NamedTuple):
    function: int
    keys: Tensor


class RunSeed(NamedTuple):
    """A random int64."""


class Foreign(NamedTuple):
    """A node that only a session can run. `reason` completes "The node runs on NumPy because ...".

    One that `is_numeric` has no text, container or kernel of the user's to excuse that.
    """

    node: bytes
    reason: str
    is_numeric: bool


Action: TypeAlias = NativeCall | TextCodes | Labels | ZipMap | RunSeed | Foreign


class HostStep(NamedTuple):
    action: Action
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    origins: tuple[Origin, ...] = ()


class PooledArray(NamedTuple):
    """An array in a constant pool."""

    pool: int
    offset: int
    dtype: DType
    shape: tuple[int, ...]


class HostProgram(NamedTuple):
    inputs: tuple[str, ...]
    constants: dict[str, PooledArray | Tensor]
    steps: tuple[HostStep, ...]
    outputs: tuple[str, ...]
    # The inputs that are overwritten, and then stand among the outputs.
    donated: tuple[str, ...]


class Image(NamedTuple):
    """Linked code that runs at any page. `imports` says where the address of each C library function goes."""

    code: bytes
    functions: tuple[int, ...]
    imports: dict[str, int]


# For each input its dtype and shape, in which equal names stand for equal sizes; or None if it is no tensor.
Variant: TypeAlias = tuple[tuple[DType, tuple[int | str, ...]] | None, ...]


class Executable(NamedTuple):
    """A program for inputs that fit `variant`. Its constant `pools` are files, which are named by their digests.

    `pieces` has the pool and offset of each large constant by its digest, so that other executables can share it.
    A shipped executable has a library in the place of its `image`.
    """

    target: str
    variant: Variant
    program: HostProgram
    pools: tuple[str, ...]
    pieces: dict[str, tuple[int, int]]
    image: Image | None
