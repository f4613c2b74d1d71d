"""The gradients of windows that slide over a padded input, which convolutions and pools share.

On a tape that `is_for_compiler` they are private operators, whose lowerings are quicker than their bodies.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, add_at, concat
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.windows import make_windows

# The lowerings have a loop nest for each phase of the strides.
_MOST_PHASES = 16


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
        self._geometry = {"strides": self._strides, "dilations": self._dilations, "group": group}
        has_sizes = all(isinstance(size, int) and size > 0 for size in w.shape)
        self._may_be_private = w.tape.is_for_compiler and w.dtype == np.float32 and has_sizes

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
        return padded.op("Conv", self._w, **self._geometry)

    def by_input(self, x: Var, front: Var, g: Var) -> Var:
        """The gradient of `collect` for `x`, which lies at `front` in the padded input. Only its shape is read."""
        if (own := self.private_attributes(front, in_phases=True)) is not None:
            return g.op("ConvInputGradient", self._w, x, **own, group=self._group)
        return fit(g.op("ConvTranspose", self._w, **self._geometry), -front, spatial_sizes(x))

    def by_filters(self, x: Var, front: Var, g: Var) -> Var:
        """The gradient of `collect` for the filters: a convolution in which batch and channels trade places."""
        if (own := self.private_attributes(front)) is not None:
            return g.op("ConvFilterGradient", self._w, x, **own, group=self._group)
        padded = fit(x, front, self.reach(g))
        spatial: Sequence[int] = range(2, padded.rank)
        if self._group == 1:
            columns = padded.swap(0, 1)
        else:
            channels, sizes = self._w.sizes([1]), spatial_sizes(padded)
            grouped = padded.reshape(0, self._group, channels, sizes).transpose(2, 1, 0, *(a + 1 for a in spatial))
            columns = grouped.reshape(channels, -1, sizes)
        settings = {"strides": self._dilations, "dilations": self._strides, "group": self._group}
        return columns.op("Conv", g.swap(0, 1), **settings).transpose(1, 0, *spatial)

    def private_attributes(self, front: Var, *, in_phases: bool = False) -> dict[str, Any] | None:
        """Those of a private operator on these windows, or None if it takes standard nodes."""
        if not self._may_be_private or front.value is None or (in_phases and math.prod(self._strides) > _MOST_PHASES):
            return None
        return {
            "front": front.value.tolist(),
            "strides": self._strides,
            "dilations": self._dilations,
            "domain": PRIVATE,
        }


@composite("TrainedConv", domain=PRIVATE)
def trained_conv(
    x: Var, w: Var, bias: Var | None = None, *, may_tile: int, usual_sizes: Sequence[int] | None, **attributes: Any
) -> Var:
    """A Conv inside a step of training. Its rounding may be that of a whole tile of pixels, and not of one window.

    Here and in its gradients, `may_tile` allows that. `usual_sizes` is a guess at the first input's spatial sizes.
    """
    return x.op("Conv", w, bias, **attributes)


@composite("ConvInputGradient", domain=PRIVATE)
def conv_input_gradient(g: Var, w: Var, x: Var, *, front: Sequence[int], **geometry: Any) -> Var:
    return Sliding(w, **geometry).by_input(x, x.like(front), g)


@composite("ConvFilterGradient", domain=PRIVATE)
def conv_filter_gradient(g: Var, w: Var, x: Var, *, front: Sequence[int], **geometry: Any) -> Var:
    return Sliding(w, **geometry).by_filters(x, x.like(front), g)


@composite("MaxPoolGradient", domain=PRIVATE)
def max_pool_gradient(g: Var, y: Var, x: Var, **attributes: Any) -> Var:
    """`attributes` are those of the MaxPool that made `y` of `x`."""
    _, indices = x.multi_op("MaxPool", 2, **attributes)
    return add_at(g, indices, x.count()).reshape_like(x)
