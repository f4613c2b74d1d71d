"""What convolutions and pools share: an input padded as far as their windows reach."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import (
    Index,
    Position,
)
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.registry import (
    expect,
    expect_kind,
    validating,
)
from onnxloom.dims import Dim, Size, maximum, minimum
from onnxloom.opset.windows import Window, make_windows

_LARGEST_PLAIN_POOL = 16
Padder: TypeAlias = Callable[[Sequence[tuple[Size, Size]]], Operand]


def slid_over(x: Operand, windows: Sequence[Window], fill: float | Padder) -> tuple[Operand, list[Size]]:
    """`x` padded as far as the windows reach, and how many there are along each axis."""
    expect_kind(x, "fiu")
    expect(x.rank == len(windows) + 2, "its kernel_shape does not fit its input")
    counts, pads = [], list[tuple[Size, Size]]([(0, 0), (0, 0)])
    for window, size in zip(windows, x.shape[2:], strict=True):
        (before, after), seen = window.padding(size), within_reach(window, size)
        if window.may_be_cut_short and isinstance(size, Dim):
            # The exact count would put a max() into every later size.
            x.builder.at_most(0, window.room(size))
            window = window._replace(pools=False)
        counts.append(window.count(size))
        overhangs = window.stride > 1 and (window.ceil_mode or (window.may_be_cut_short and isinstance(size, int)))
        if overhangs or seen.kernel != window.kernel:
            after = maximum(seen.reach(counts[-1]) - size - before, 0)
        pads.append((before, after))
    # No buffer may be empty, so a border that could be gets a spare element.
    spare = [(int(isinstance(before, Dim)), int(isinstance(after, Dim))) for before, after in pads]
    wider = [(before + a, after + b) for (before, after), (a, b) in zip(pads, spare, strict=True)]
    source = fill(wider) if callable(fill) else padded(x, wider, x.builder.constant(np.array(fill, x.dtype)))
    shape = [size - sum(pair) for size, pair in zip(source.shape, spare, strict=True)]
    return source.view(shape, lambda at: [index + a for index, (a, _) in zip(at, spare, strict=True)]), counts


def within_reach(window: Window, size: Size) -> Window:
    """Less the taps of a pool that only ever meet padding. Exporters write a global pool with a vast kernel."""
    if not window.pools or window.dilation > 1 or window.kernel <= _LARGEST_PLAIN_POOL:
        return window
    return window._replace(kernel=minimum(window.kernel, size + window.padding(size)[0]))


def taps_of(windows: Sequence[Window], places: Position, taps: Position) -> list[Index]:
    return [p * window.stride + t * window.dilation for window, p, t in zip(windows, places, taps, strict=True)]


def windows_of(kernel: Sequence[Size], group: int, geometry: dict[str, Any]) -> tuple[Window, ...]:
    expect(list(geometry.get("kernel_shape") or kernel) == list(kernel), "its kernel_shape may differ from its weights")
    expect(group > 0, "it has no group")
    geometry = geometry | {"kernel_shape": kernel}
    with validating():
        return make_windows(**geometry)
