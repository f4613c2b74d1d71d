"""What `compare` finds, and how it reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxloom.errors import quoted
from onnxloom.inspection.comparing.differences import Gap
from onnxloom.inspection.comparing.layers import Layer, decibels
from onnxloom.inspection.feeding import Kept, kept_cells
from onnxloom.reports import Block, Note, Place, Report, Table, counted, plain, shortened_list

_MOST_LISTED_ROWS = 10


def relative_error(snr_db: float) -> float:
    """The norm of an error over that of its value."""
    return 10 ** (-snr_db / 20)


def precision_note(matmul_precision: str, errors: Mapping[str, float]) -> str:
    shares = shortened_list([f"{error:.1e} in {quoted(name)}" for name, error in errors.items()], 3)
    return f"At the precision {quoted(matmul_precision)}, the error as a share of the output's norm is {shares}."


@dataclass(frozen=True, kw_only=True)
class Difference(Gap):
    """The gap in the value `name`, which `node` of the first model writes, and which the second calls `other_name`."""

    name: str
    node: str
    operator: str
    is_output: bool = False
    other_name: str
    snr_db: float | None = None
    place: Place = field(repr=False)

    def __str__(self) -> str:
        return f"{self.operator} node {quoted(self.node)}, in {quoted(self.name)}: {self.how_far()}"


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """`compared` has every value that both sides have, in the order of the run, and `differences` those that part.

    Between two models, `layers` has those that add an error of their own, the worst first. `matmul_precision` is
    the first side's.
    """

    sides: tuple[str, str]
    compared: list[Difference]
    layers: list[Layer] = field(default_factory=list)
    kept: Kept = field(default_factory=dict)
    matmul_precision: str = "highest"

    @property
    def differences(self) -> list[Difference]:
        return [entry for entry in self.compared if not entry.agrees]

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def first_difference(self) -> Difference | None:
        return next(iter(self.differences), None)

    def to_dict(self) -> dict[str, Any]:
        outputs = [entry for entry in self.compared if entry.is_output]
        rows = sorted({row for entry in outputs for row in entry.rows}) if self.kept else []
        return plain(
            {
                "ok": self.ok,
                "sides": self.sides,
                "matmul_precision": self.matmul_precision,
                "compared": len(self.compared),
                "first_difference": self.first_difference,
                "differences": self.differences,
                "outputs": outputs,
                "layers": self.layers,
                "kept": {row: dict(zip(self.kept, kept_cells(self.kept, row), strict=True)) for row in rows},
            }
        )

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        sides, differences = " and ".join(self.sides), self.differences
        if differences:
            yield f"{sides} differ in {len(differences):,} of {counted(len(self.compared), 'value')}."
        else:
            yield f"{sides} agree on {counted(len(self.compared), 'value')}."
        if rounded := sum(entry.agrees and entry.rounded > 0 for entry in self.compared):
            yield f"Single rounding steps in quantized tensors explain the gaps in {counted(rounded, 'value')}."
        inner = [entry for entry in differences if not entry.is_output]
        outputs = [entry for entry in self.compared if entry.is_output]
        errors = {entry.name: relative_error(entry.snr_db) for entry in outputs if entry.snr_db is not None}
        if self.matmul_precision != "highest" and errors:
            yield precision_note(self.matmul_precision, errors)
        # Where many layers each add a little, the first of them says nothing.
        is_spread = len(self.layers) > 1
        if differences and not is_spread:
            yield Note(f"First at {differences[0]}.", differences[0].place)
        if self.layers:
            yield from self._ranking(outputs, rows)
        if inner and not (is_spread and rows is not None and len(inner) > rows):
            yield self._table("value", inner, rows)
        if outputs:
            yield self._table("output", outputs, rows)

    def _ranking(self, outputs: Sequence[Difference], rows: int | None) -> Iterator[Block]:
        ratios = [f"{quoted(e.name)} has {decibels(e.snr_db)} dB" for e in outputs if e.snr_db is not None]
        yield "Signal to noise, by each layer's own error, the worst first." + (
            f" In the end, {shortened_list(ratios, 3)}." if ratios else ""
        )
        shown = self.layers[:rows]
        cells = [layer.cells() for layer in shown]
        headers = ("layer", "operator", ">own dB", ">inherited dB", ">total dB")
        yield Table(headers, cells, len(self.layers) - len(shown), [Place(layer.shown_as) for layer in shown])

    def _table(self, title: str, entries: Sequence[Difference], rows: int | None) -> Table:
        most, kept = rows and min(rows, _MOST_LISTED_ROWS), self.kept if title == "output" else {}

        def cells(entry: Difference) -> tuple[str, ...]:
            if entry.mismatch:
                return entry.name, entry.operator, "all", "", "", entry.mismatch, *[""] * len(kept)
            gaps = f"{entry.max_absolute:.3g}", f"{entry.max_relative:.2g}"
            ids = ([kept_cells({name: kept[name]}, row)[0] for row in entry.rows] for name in kept)
            lists = (shortened_list(items, most) for items in (entry.rows, *ids))
            return entry.name, entry.operator, f"{entry.count:,} of {entry.size:,}", *gaps, *lists

        headers = (title, "from", ">differ", ">largest gap", ">relative", "rows", *kept)
        shown = entries[:rows]
        places, own = [entry.place for entry in shown], range(len(headers) - len(kept), len(headers))
        return Table(headers, [*map(cells, shown)], len(entries) - len(shown), places, own)
