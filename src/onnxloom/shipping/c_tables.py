"""Writes an executable's programs as the constants that `c/tables.h` describes."""

from collections.abc import Iterable, Sequence

from onnxloom.executable import format
from onnxloom.executable.format import Program, Step, Stored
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


class Tables:
    def __init__(self) -> None:
        self.lines, self.n_slots = list[str](), 0

    def array(self, element: str, items: Iterable[object]) -> str:
        self.lines.append(f"static {element} const table{len(self.lines)}[] = {braces(items)};")
        return f"table{len(self.lines) - 1}"

    def strings(self, texts: Iterable[object]) -> str:
        return self.array("const char *", map(c_string, texts))

    def new_slots(self, count: int) -> range:
        self.n_slots += count
        return range(self.n_slots - count, self.n_slots)

    def _slots(self, slots: Sequence[int]) -> str:
        return braces((len(slots), self.array("int", slots)))

    def program(self, program: Program) -> str:
        """Its inputs take the next slots."""
        inputs, constants = self.new_slots(len(program.inputs)), self.new_slots(len(program.constants))
        slots, steps = dict(zip((*program.inputs, *program.constants), (*inputs, *constants), strict=True)), []
        for step in program.steps:
            read, made = [slots[name] if name else -1 for name in step.inputs], self.new_slots(len(step.outputs))
            slots.update(zip(step.outputs, made, strict=True))
            node = c_string("".join(map(str, step.origins[:1])))
            steps.append(braces((*self._action(step), f".inputs = {self._slots(read)}", self._slots(made), node)))
        tensors = self.array("Tensor", [*map(self._constant, program.constants.values())])
        lists = map(self._slots, (inputs, [slots[name] for name in program.outputs], constants))
        return self.array("Program", [braces((*lists, tensors, len(steps), self.array("Step", steps)))])

    def _constant(self, item: Stored | Tensor) -> str:
        if isinstance(item, Stored):
            return c_tensor(item.dtype, item.shape, f"onnxloom_weights + {item.offset}")
        data = self.strings(item.flat) if item.dtype == STRING else self.array("_Alignas(8) uint8_t", item.tobytes())
        return c_tensor(item.dtype, item.shape, data)

    def _action(self, step: Step) -> list[str]:
        match action := step.action:
            case format.Region():
                failures = (index_failure(blamed(section.nodes)) for section in action.sections)
                tape = self.array("int64_t", (f"(int64_t){word % 2**64}u" for word in action.tape.tolist()))
                types = self.array("int", map(code_of, action.output_dtypes))
                return ["REGION", f".tape = {tape}", types, self.strings(action.guards), self.strings(failures)]
            case format.TextCodes(words=words):
                # No C string holds a zero.
                listed = (pair for pair in enumerate(words.tolist()) if "\0" not in pair[1])
                return ["TEXT_CODES", *self._words(sorted(listed, key=lambda pair: encode_text(pair[1])))]
            case format.Labels(words=words):
                return ["LABELS", *self._words([*enumerate(words.tolist())])]
            case format.Branch():
                return ["BRANCH", f".bodies = {braces([*map(self.program, action)])}"]
            case format.Loop(body, n_states, stacks):
                empty = 0 if stacks is None else self.array("Tensor", [*map(self._constant, stacks)])
                spare = self.array("int", self.new_slots(1 + n_states))
                return ["LOOP", f".bodies = {braces([self.program(body)])}", str(n_states), spare, str(empty)]
        return [{format.Measure: "MEASURE", format.RunSeed: "RUN_SEED"}[type(action)]]  # type: ignore[index]

    def _words(self, pairs: Sequence[tuple[int, str]]) -> tuple[str, str]:
        return f".words = {self.array('Word', (braces((c_string(w), code)) for code, w in pairs))}", str(len(pairs))
