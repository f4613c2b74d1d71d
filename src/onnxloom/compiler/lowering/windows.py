"""What convolutions and pools share: an input padded as far as their windows reach."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import (
    Index,
    Position,
)
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.registry import (
    expect,
    expect_kind,
    validating,
)
from onnxloom.dims import Dim, Size, let, maximum, minimum
from onnxloom.opset.windows import Window, make_windows

_LARGEST_PLAIN_POOL = 16
Padder: TypeAlias = Callable[[Sequence[tuple[Size, Size]]], Operand]


def slid_over(x: Operand, windows: Sequence[Window], fill: float | Padder) -> tuple[Operand, list[Size]]:
    """`x` padded as far as the windows reach, and how many there are along each axis."""
    expect_kind(x, "fiu")
    expect(x.rank == len(windows) + 2, "its kernel_shape does not fit its input")
    counts = []
    pads = list[tuple[Size, Size]]([(0, 0), (0, 0)])
    for window, size in zip(windows, x.shape[2:], strict=True):
        (before, after) = window.padding(size)
        seen = within_reach(window, size)
        counts.append(count_of(window, size))
        overhangs = window.stride > 1 and (window.ceil_mode or (window.may_be_cut_short and isinstance(size, int)))
        if overhangs or is_vast(window):
            after = maximum(seen.reach(counts[-1]) - size - before, 0)
        pads.append((before, after))
    # No buffer may be empty, so a border that could be gets a spare element.
    spare = [(int(isinstance(before, Dim)), int(isinstance(after, Dim))) for before, after in pads]
    wider = [(before + a, after + b) for (before, after), (a, b) in zip(pads, spare, strict=True)]
    source = fill(wider) if callable(fill) else padded(x, wider, x.builder.constant(np.array(fill, x.dtype)))
    shape = [size - sum(pair) for size, pair in zip(source.shape, spare, strict=True)]
    return source.view(shape, lambda at: [index + a for index, (a, _) in zip(at, spare, strict=True)]), counts


def count_of(window: Window, size: Size) -> Size:
    """If the window may be cut short, the formula names the size three times, and would swell from pool to pool."""
    return let(window.count(size)) if window.may_be_cut_short else window.count(size)


def within_reach(window: Window, size: Size) -> Window:
    """Less the taps of a pool that never meet a pixel."""
    if is_vast(window):
        return window._replace(kernel=minimum(window.kernel, size + window.padding(size)[0]))
    if window.may_be_cut_short and isinstance(size, Dim):
        padded_size = size + window.before + window.after
        return window._replace(kernel=minimum(window.kernel, (padded_size + window.dilation - 1) // window.dilation))
    return window


def is_vast(window: Window) -> bool:
    """Exporters write a global pool with a vast kernel."""
    is_long = isinstance(window.kernel, int) and window.kernel > _LARGEST_PLAIN_POOL
    return window.pools and window.dilation == 1 and is_long


def taps_of(windows: Sequence[Window], places: Position, taps: Position) -> list[Index]:
    return [p * window.stride + t * window.dilation for window, p, t in zip(windows, places, taps, strict=True)]


def windows_of(kernel: Sequence[Size], group: int, geometry: dict[str, Any]) -> tuple[Window, ...]:
    """Inference requires that the attribute `kernel_shape`, if there is one, equals `kernel`."""
    expect(group > 0, "it has no group")
    geometry = geometry | {"kernel_shape": geometry.get("kernel_shape") or kernel}
    with validating():
        return make_windows(**geometry)
