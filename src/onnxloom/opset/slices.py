"""The arithmetic of Slice, Split and Pad."""

from collections.abc import Sequence

from onnxloom.opset.axes import positive_axes


def clamped_slice(start: int, end: int, step: int, size: int) -> slice:
    """The Python slice that ONNX means. Going backwards, a start before the axis still takes its first element."""
    if step == 0:
        raise ValueError("a step is 0")
    return slice(max(start, -size) if step < 0 else start, end, step)


def slice_index(
    shape: Sequence[int], starts: Sequence[int], ends: Sequence[int], axes: Sequence[int], steps: Sequence[int]
) -> tuple[slice, ...]:
    """A slice for each axis of `shape`. Empty `axes` and `steps` take their defaults."""
    axes, steps = axes or range(len(starts)), steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError(f"it has {len(starts)} starts, {len(ends)} ends, {len(axes)} axes and {len(steps)} steps")
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(positive_axes(axes, len(shape)), starts, ends, steps, strict=True):
        index[axis] = clamped_slice(start, end, step, shape[axis])
    return tuple(index)


def even_parts(size: int, count: int) -> list[int]:
    """The sizes of `count` equal parts. Where they cannot be equal, the parts at the end are smaller."""
    part = -(-size // count)
    return [max(min(part, size - index * part), 0) for index in range(count)]


def pads_by_axis(pads: Sequence[int], axes: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """For each axis, what Pad adds before it and after it."""
    padded = range(rank) if axes is None else positive_axes(axes, rank)
    if len(pads) != 2 * len(padded):
        raise ValueError(f"{len(padded)} axes need {2 * len(padded)} pads, not {len(pads)}")
    given = {axis: (pads[index], pads[index + len(padded)]) for index, axis in enumerate(padded)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]
