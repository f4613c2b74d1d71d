"""Runs a region on one thread, a section at a time, and shows each to an observer as a step of its own."""

from collections.abc import Callable

import numpy as np

from onnxloom.executable import abi
from onnxloom.executable.abi import FRAME
from onnxloom.executable.format import NativeCall, Section
from onnxloom.executable.plan import Observer, Step
from onnxloom.values import Tensor

# The steps under way, from the outermost: a section, and the attribute of the body that it is in, if it is in one.
_Path = list[tuple[int, str]]


def run_in_sections(region: NativeCall, arena: Tensor, resume: Callable[[], bool], observer: Observer) -> None:
    """`resume` goes on with the prepared `arena` until the section changes, or less far."""
    tape = region.tape.tolist()
    watcher = _Watcher(region, arena, observer)
    paths = [_path_to(region, number) for number in range(len(region.sections))]
    arena[abi.IS_STEPPING] = 1
    for _ in range(0, arena[FRAME + abi.ALL_ROWS], arena[FRAME + abi.BLOCK_ROWS]):
        position = tape[abi.FIRST_CALL]
        while tape[position + abi.KERNEL] >= 0:
            section = tape[position + abi.SECTION]
            if section != abi.NO_SECTION:
                watcher.move_to(paths[section])
            resume()
            position = arena.item(abi.POSITION)
        watcher.move_to([])


def _path_to(region: NativeCall, number: int) -> _Path:
    path = [(number, "")]
    while (parent := region.sections[path[0][0]].parent) is not None:
        path = [parent, *path] if parent[1] else [parent]
    return path


class _Watcher:
    def __init__(self, region: NativeCall, arena: Tensor, observer: Observer) -> None:
        self._sections = region.sections
        self._arena = arena
        self._observer = observer
        self._steps = [_step_of(section, number) for number, section in enumerate(region.sections)]
        self._path: _Path = []

    def move_to(self, goal: _Path) -> None:
        path, observer = self._path, self._observer
        while path and path != goal[: len(path)]:
            number, attribute = path.pop()
            if attribute:
                observer.end_body()
            if path == goal[: len(path)] and len(goal) > len(path) and goal[len(path)][0] == number:
                # The step goes on, in another of its bodies or between two.
                self._enter(*goal[len(path)])
                break
            written = self._arena[FRAME + self._sections[number].written]
            observer.end_step(self._steps[number], [np.broadcast_to(np.uint8(0), written)])
        for number, attribute in goal[len(path) :]:
            observer.begin_step(self._steps[number], ())
            self._enter(number, attribute)

    def _enter(self, number: int, attribute: str) -> None:
        if attribute:
            self._observer.begin_body(attribute, (), ())
        self._path.append((number, attribute))


def _step_of(section: Section, number: int) -> Step:
    names = (*(name for node in section.nodes for name in node.outputs), str(number))
    return Step(tuple, (), names, section.nodes, section.label)
