"""What convolutions and pools share: windows that slide over a padded input."""

from collections.abc import Sequence
from typing import Any

from onnxloom.composites.values import Var, concat
from onnxloom.opset.windows import make_windows


def spatial_sizes(x: Var) -> Var:
    return x.sizes(range(2, x.rank))


def fit(x: Var, front: Var, length: Var) -> Var:
    """`x` placed at `front` among zeros of the spatial sizes `length`. What falls outside is cut off."""
    pads = concat([front, length - front - spatial_sizes(x)])
    return x if pads.value is not None and not pads.value.any() else x.pad(pads, range(2, x.rank))


class Sliding:
    """The windows of a node whose filters are `w`."""

    def __init__(self, w: Var, group: int = 1, **attributes: Any) -> None:
        windows = make_windows(**{**attributes, "kernel_shape": w.shape[2:]})
        self._w, self._group, self._auto_pad = w, group, windows[0].auto_pad
        self._strides = [window.stride for window in windows]
        self._dilations = [window.dilation for window in windows]
        self._before = [window.before for window in windows]

    def reach(self, y: Var) -> Var:
        """The sizes that are covered by one window for each position of `y`."""
        return (spatial_sizes(y) - 1) * self._strides + (spatial_sizes(self._w) - 1) * self._dilations + 1

    def front(self, excess: Var, derived: bool = False) -> Var:
        """The padding before each axis. Where it is not given, it is a share of the `excess` of reach over size."""
        if not (derived or self._auto_pad.startswith("SAME")):
            return excess.like(self._before)
        excess = excess.op("Max", 0)
        return excess / 2 if self._auto_pad == "SAME_UPPER" else excess - excess / 2

    def collect(self, padded: Var) -> Var:
        """The weighted sum of each window."""
        return padded.op("Conv", self._w, strides=self._strides, dilations=self._dilations, group=self._group)

    def spread(self, y: Var) -> Var:
        """The transpose of `collect`."""
        return y.op("ConvTranspose", self._w, strides=self._strides, dilations=self._dilations, group=self._group)

    def by_filters(self, padded: Var, g: Var) -> Var:
        """The gradient of `collect` for the filters: a convolution in which batch and channels trade places."""
        spatial: Sequence[int] = range(2, padded.rank)
        if self._group == 1:
            columns = padded.swap(0, 1)
        else:
            channels, sizes = self._w.sizes([1]), spatial_sizes(padded)
            grouped = padded.reshape(0, self._group, channels, sizes).transpose(2, 1, 0, *(a + 1 for a in spatial))
            columns = grouped.reshape(channels, -1, sizes)
        settings = {"strides": self._dilations, "dilations": self._strides, "group": self._group}
        return columns.op("Conv", g.swap(0, 1), **settings).transpose(1, 0, *spatial)
