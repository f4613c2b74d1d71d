"""Short names for a program's buffers, loop variables and abbreviated sizes."""

import re
from collections import Counter
from collections.abc import Iterable

from onnxloom.compiler.formulas import Axis, Buffer
from onnxloom.compiler.program import Program
from onnxloom.dims import Size
from onnxloom.dims.dim import Atom, terms_of
from onnxloom.errors import printable
from onnxloom.values import dtype_name

_PLAIN = re.compile(r"[A-Za-z_/][\w./:-]*", re.ASCII)
_MADE_UP = re.compile(r"[a-z]\d+")
_QUOTED_SYMBOL = re.compile(r"'(#\w+)'")
_LET = re.compile(r"let_[0-9a-f]{16}")


def name_text(name: str) -> str:
    """A name from the model, which cannot be taken for one that the printer made up."""
    return name if _PLAIN.fullmatch(name) and not _MADE_UP.fullmatch(name) else printable(repr(name))


class ProgramNames:
    """`pending` has the lines that define the sizes which were named since it was last emptied."""

    def __init__(self, program: Program) -> None:
        self._names: dict[Buffer | Axis | str, str] = {b: name_text(port.name) for b, port in program.ports.items()}
        self._counts = Counter[str]()
        self.pending: list[str] = []

    def fresh(self, letter: str) -> str:
        self._counts[letter] += 1
        return f"{letter}{self._counts[letter] - 1}"

    def begin_nest(self, axes: Iterable[Axis], reduced: Iterable[Axis]) -> None:
        for letter, own in (("i", axes), ("k", reduced)):
            looped = (axis for axis in own if axis.size != 1)
            self._names.update((axis, f"{letter}{number}") for number, axis in enumerate(looped))
        self._counts["v"] = 0

    def axis(self, axis: Axis) -> str:
        return self._names[axis]

    def buffer(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = self.fresh("t" if buffer.array is None else "c")
        return self._names[buffer]

    def typed(self, buffer: Buffer) -> str:
        return f"{self.buffer(buffer)}: {dtype_name(buffer.dtype)}[{self.sizes(buffer.shape)}]"

    def sizes(self, sizes: Iterable[Size]) -> str:
        return ", ".join(map(self.size, sizes))

    def size(self, size: Size) -> str:
        return self.with_lets(str(size), size)

    def with_lets(self, text: str, *sizes: Size) -> str:
        """`text` shows these sizes. Their abbreviations get short names."""
        for atoms, _ in (term for size in sizes for term in terms_of(size)):
            for atom in atoms:
                self._name_lets(atom)
        text = _QUOTED_SYMBOL.sub(r"\1", text)
        return printable(_LET.sub(lambda found: self._names.get(found[0], found[0]), text))

    def _name_lets(self, atom: Atom) -> None:
        if atom.op != "let":
            self.with_lets("", *atom.args)
        elif atom not in self._names:
            formula = self.size(atom.args[0])
            self._names[atom] = self.fresh("s")
            self.pending.append(f"let {self._names[atom]} = {formula}")
