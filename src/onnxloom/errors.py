"""The exception family."""

from collections.abc import Iterable

_LONGEST_NAME, _LONGEST_TEXT = 120, 240
# Python calls these unprintable, but ordinary writing has them: spaces of other widths, the soft hyphen, joiners
# and the two marks of direction.
SPACES_AND_JOINERS = frozenset("\xa0\xad\u1680\u202f\u205f\u2060\u3000").union(map(chr, range(0x2000, 0x2010)))


class OnnxLoomError(Exception):
    """Base of every refusal. `node`, `operator` and `input_types` are set when one node is at fault."""

    def __init__(
        self, message: str, *, node: str | None = None, operator: str | None = None, input_types: tuple[str, ...] = ()
    ) -> None:
        super().__init__(message)
        self.node = node
        self.operator = operator
        self.input_types = input_types


class ModelError(OnnxLoomError):
    """The model is damaged, invalid or past a limit."""


class FeedError(OnnxLoomError):
    """The data does not fit the model's inputs."""


class ShapeError(OnnxLoomError):
    """Sizes contradict one another."""


class RunError(OnnxLoomError):
    """A node failed on the values that reached it."""


class ConstraintError(FeedError, ShapeError, RunError):
    """A node failed because the sizes of the feeds break a constraint of the model."""


class GradientError(OnnxLoomError):
    """The model cannot be differentiated as asked."""


def printable(text: str) -> str:
    """Text from a model with its control characters escaped, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in SPACES_AND_JOINERS else ascii(c)[1:-1] for c in text)


def shortened(thing: object) -> str:
    """Text that may hold parts of a model, such as a type with its named sizes, fit for a message."""
    text = str(thing)
    return printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "...")


def quoted(name: object) -> str:
    """A name from a model or a user, short and safe enough for a message."""
    text = str(name)
    return repr(text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "...")


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names`, quoted."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(quoted, items[:most])) + rest


def sentence(cause: object) -> str:
    """The text of an exception, on one line and with a full stop."""
    return printable(" ".join(str(cause).split())[:400] or type(cause).__name__).rstrip(".") + "."


def node_text(op_type: str, name: str, outputs: Iterable[str]) -> str:
    operator, written = printable(op_type[:80]), next(filter(None, outputs), "")
    return (
        f"{operator} node {quoted(name)}" if name or not written else f"{operator} node that writes {quoted(written)}"
    )
