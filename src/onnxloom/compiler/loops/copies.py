"""Lets a buffer live where Pad or Concat would copy it, so that its writers fill that place and its readers read it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, Read, Substitution
from onnxloom.compiler.loops.fusion import Fused, FusedLoop, Item, covers
from onnxloom.compiler.loops.orders import take_order


def without_copies(items: Sequence[Item], outputs: Collection[Buffer]) -> list[Item]:
    changing = {kernel.write.target for item in items if isinstance(item, FusedLoop) for kernel in kernels_in(item)}
    copies: dict[Buffer, Fused] = {}
    for item in reversed(items):
        if isinstance(item, Fused) and item.write.target.hosts and item.write.target not in outputs:
            source = _source_of(item)
            if source is not None and source not in changing and source not in outputs:
                copies.setdefault(source, item)
    for copy in reversed(copies.values()):
        take_order(Read(copy.write.target, copy.write.indices), copy.write.value.detail)
    return _moved(items, copies) if copies else list(items)


def kernels_in(item: Item) -> Iterator[Fused]:
    if isinstance(item, Fused):
        yield item
    elif isinstance(item, FusedLoop):
        yield from (kernel for inner in item.body for kernel in kernels_in(inner))


def _source_of(kernel: Fused) -> Buffer | None:
    """The buffer that the kernel copies whole, if its order is free."""
    write = kernel.write
    if write.value.op != "read" or (buffer := write.value.detail.buffer).dense:
        return None
    return buffer if covers(write.value.detail, {axis for axis in write.axes if axis.size != 1}) else None


def _moved(items: Sequence[Item], copies: dict[Buffer, Fused]) -> list[Item]:
    kept, dropped = list[Item](), set(copies.values())
    for item in items:
        if isinstance(item, FusedLoop):
            kept.append(item._replace(body=_moved(item.body, copies)))
        elif not isinstance(item, Fused) or copies.keys().isdisjoint(
            (item.write.target, *(r.buffer for r in item.reads))
        ):
            kept.append(item)
        elif item not in dropped:
            write, nodes, buffer = item.write.rewritten(_Moving(copies)), item.nodes, item.write.target
            while buffer in copies:
                nodes, buffer, write.whole = (*copies[buffer].nodes, *nodes), copies[buffer].write.target, False
            kept.append(replace(item, write=write, nodes=nodes))
    return kept


class _Moving(Substitution):
    def __init__(self, copies: dict[Buffer, Fused]) -> None:
        super().__init__({})
        self._copies = copies

    def element(self, place: Read) -> Read:
        place = super().element(place)
        while place.buffer in self._copies:
            copy = self._copies[place.buffer].write
            pairs = zip(copy.value.detail.indices, place.indices, strict=True)
            place = Substitution({a: index for own, index in pairs for a in own.axes}).element(
                Read(copy.target, copy.indices)
            )
        return place
