"""Groups nodes by the modules in their names, such as /encoder/layer.3/dense/MatMul, so that no edge runs backwards."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_DEEPEST = 12


class ModuleMember(NamedTuple):
    box: int
    name: str
    reads: list[int]


class Module(NamedTuple):
    """`title` is the end of `name` that the module around it lacks."""

    title: str
    name: str
    items: list[Module | ModuleMember]

    def members(self) -> list[ModuleMember]:
        return [m for item in self.items for m in (item.members() if isinstance(item, Module) else [item])]


def by_module(members: Sequence[ModuleMember], depth: int = 0) -> list[Module | ModuleMember]:
    """`members` come in running order, and so does the result. They share `depth` modules already."""
    keys = [_modules_of(member)[depth : depth + 1] or member.box for member in members]
    items: list[Module | ModuleMember] = []
    for piece in _pieces(members, keys):
        if len(piece) == 1:
            items += piece
            continue
        path, inside = _modules_of(piece[0])[: depth + 1], by_module(piece, depth + 1)
        if isinstance(only := inside[0], Module) and len(inside) == 1:
            items.append(only._replace(title=f"{path[-1]}/{only.title}"))
        else:
            items.append(Module(path[-1], "/" * piece[0].name.startswith("/") + "/".join(path), inside))
    return items


def _modules_of(member: ModuleMember) -> tuple[str, ...]:
    return tuple(filter(None, member.name.split("/")[:-1]))[:_DEEPEST]


def _pieces(members: Sequence[ModuleMember], keys: Sequence[object]) -> Iterator[list[ModuleMember]]:
    """The members of each key together. A key is cut in pieces where values leave it and come back."""
    place = {member.box: at for at, member in enumerate(members)}
    reads = [{place[box] for box in member.reads if box in place} for member in members]
    left, readers = defaultdict[object, list[int]](list), defaultdict[int, list[object]](list)
    waiting = dict.fromkeys(keys, 0)
    for at, key in enumerate(keys):
        left[key].append(at)
        for source in (source for source in reads[at] if keys[source] != key):
            readers[source].append(key)
            waiting[key] += 1
    ready, done, earliest = sorted(left[key][0] for key in left if not waiting[key]), set[int](), 0
    while len(done) < len(members):
        while earliest in done:
            earliest += 1
        key, piece = keys[heapq.heappop(ready) if ready else earliest], []
        for at in left[key]:
            if reads[at] <= done:
                done.add(at)
                piece.append(at)
        left[key] = [at for at in left[key] if at not in done]
        for reader in (reader for at in piece for reader in readers[at]):
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, left[reader][0])
        yield [members[at] for at in piece]
