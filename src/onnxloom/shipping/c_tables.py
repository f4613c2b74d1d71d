"""Writes an executable's programs as the constants that `c/tables.h` describes."""

from collections.abc import Iterable, Iterator, Sequence

from onnxloom.executable import format
from onnxloom.executable.format import HostProgram, HostStep, PooledArray
from onnxloom.executable.shipped import blamed, index_failure
from onnxloom.graph.element_types import code_of
from onnxloom.values import STRING, DType, Tensor, encode_text

_PLAIN = frozenset(b" #$%&'()+,-.:;<=>[]^_{|}~!")


def c_string(text: object) -> str:
    """Nothing in it can end a string or a comment, or begin a trigraph."""
    pieces = (chr(b) if b in _PLAIN or bytes([b]).isalnum() else f"\\{b:03o}" for b in encode_text(str(text)))
    return f'"{"".join(pieces)}"'


def braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def c_tensor(dtype: DType | None, shape: Sequence[object] | None, data: str = "0") -> str:
    sizes = [size if isinstance(size, int) else -1 for size in shape or ()]
    return braces((0 if dtype is None else code_of(dtype), -1 if shape is None else len(sizes), braces(sizes), data))


def packed_words(words: Iterable[int]) -> Iterator[int]:
    """The bytes of int64s in zigzag LEB128, where a number near zero takes one or two."""
    for word in words:
        rest = (word << 1) ^ (word >> 63)
        while rest >= 0x80:
            yield rest & 0x7F | 0x80
            rest >>= 7
        yield rest


class Tables:
    def __init__(self, stem: str = "table") -> None:
        self._stem = stem
        self.lines = list[str]()
        self.n_slots = 0
        self.tape_words = list[int]()

    def array(self, element: str, items: Iterable[object]) -> str:
        self.lines.append(f"static {element} const {self._stem}{len(self.lines)}[] = {braces(items)};")
        return f"{self._stem}{len(self.lines) - 1}"

    def strings(self, texts: Iterable[object]) -> str:
        return self.array("const char *", map(c_string, texts))

    def program(self, program: HostProgram, inputs: str) -> str:
        """Its inputs take the first slots, as the table `inputs` says."""
        names = (*program.inputs, *program.constants, *(name for step in program.steps for name in step.outputs))
        slots = {name: slot for slot, name in enumerate(names)}
        self.n_slots = max(self.n_slots, len(names))

        def listed(names: Iterable[str]) -> str:
            numbers = [slots[name] for name in names]
            return braces((len(numbers), self.array("int", numbers)))

        steps = [
            braces((*self._action(step), f".inputs = {listed(step.inputs)}", listed(step.outputs)))
            for step in program.steps
        ]
        constants = listed(program.constants), self.array("Tensor", [*map(self._constant, program.constants.values())])
        return braces((inputs, listed(program.outputs), *constants, len(steps), self.array("HostStep", steps)))

    def _constant(self, item: PooledArray | Tensor) -> str:
        if isinstance(item, PooledArray):
            return c_tensor(item.dtype, item.shape, f"onnxloom_weights + {item.offset}")
        data = self.strings(item.flat) if item.dtype == STRING else self.array("_Alignas(8) uint8_t", item.tobytes())
        return c_tensor(item.dtype, item.shape, data)

    def _action(self, step: HostStep) -> list[str]:
        action = step.action
        match action:
            case format.NativeCall():
                failures = (index_failure(blamed(section.nodes)) for section in action.sections)
                tape_start = len(self.tape_words)
                self.tape_words += action.tape.tolist()
                types = self.array("int", map(code_of, action.output_dtypes))
                late = self.array("LateOutput", map(braces, action.late))
                guards = self.array("Requirement", (braces((c_string(t), int(guess))) for t, guess in action.guards))
                return ["REGION", f".tape_start = {tape_start}", types, late, guards, self.strings(failures)]
            case format.TextCodes(words=words):
                # No C string holds a zero.
                listed = (pair for pair in enumerate(words.tolist()) if "\0" not in pair[1])
                return ["TEXT_CODES", *self._words(sorted(listed, key=lambda pair: encode_text(pair[1])))]
            case format.Labels(words=words):
                return ["LABELS", *self._words([*enumerate(words.tolist())])]
        assert isinstance(action, format.RunSeed)
        return ["RUN_SEED"]

    def _words(self, pairs: Sequence[tuple[int, str]]) -> tuple[str, str]:
        return f".words = {self.array('Word', (braces((c_string(w), code)) for code, w in pairs))}", str(len(pairs))
