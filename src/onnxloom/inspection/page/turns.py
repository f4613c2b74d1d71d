"""The turn of each loop whose values the boxes show. All the boxes of a loop show the same one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxloom.inspection.runs.records import TracedValue
from onnxloom.inspection.scopes import Path
from onnxloom.reports import Place

Iteration = tuple[int, ...]


class Moment(NamedTuple):
    """`what` was found at `place`, in that iteration of the loops around it."""

    what: str
    place: Place
    iteration: Iteration


class Turns(NamedTuple):
    """`of_loop` has the iteration of each loop that ran, by the path of its body."""

    label: str
    place: Place | None
    of_loop: dict[Path, Iteration]

    def at(self, path: Path) -> Iteration | None:
        """None in a loop of which there is no turn to show."""
        loops = _loops_around(path)
        return self.of_loop.get(loops[-1]) if loops else ()


def turn_name(iteration: Iteration) -> str:
    return "turn " + " of turn ".join(map(str, reversed(iteration)))


def turns_to_show(moments: Sequence[Moment], records: Iterable[TracedValue]) -> list[Turns]:
    """A choice for each turn in which something was found. A loop with no finding shows its last recorded turn."""
    in_loops = [moment for moment in moments if moment.iteration]
    found = [(moment.place.path, moment.iteration) for moment in in_loops]
    recorded = sorted({(record.path, record.iteration) for record in records}, key=lambda r: (r[1], r[0]), reverse=True)
    choices: list[Turns] = []
    for moment, own in zip(in_loops, found, strict=True):
        of_loop = _consistent([own, *found, *recorded])
        if all(of_loop != choice.of_loop for choice in choices):
            choices.append(Turns(f"{turn_name(moment.iteration)}: {moment.what}", moment.place, of_loop))
    return choices or [Turns("", None, _consistent(recorded))]


def _consistent(wishes: Iterable[tuple[Path, Iteration]]) -> dict[Path, Iteration]:
    """Each loop takes the first of `wishes` that lies in the turns taken by the loops around it."""
    chosen: dict[Path, Iteration] = {}
    for path, iteration in wishes:
        for depth, loop in enumerate(_loops_around(path), 1):
            if chosen.setdefault(loop, iteration[:depth]) != iteration[:depth]:
                break
    return chosen


def _loops_around(path: Path) -> list[Path]:
    return [path[:end] for end, (_, name) in enumerate(path, 1) if name not in ("then_branch", "else_branch")]
