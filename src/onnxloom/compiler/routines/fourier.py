"""The fast Fourier transform of any length. Each lane of a vector takes another frame.

A length that is a product of small radices goes through Stockham's passes. Any other becomes a convolution of a length
that is a power of two, by Bluestein's method.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.trigonometry import cos, sin
from onnxloom.compiler.llvm.values import FLOAT64, INT64, POINTER, Value, ValueOrNumber
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.routines.vectors import copy_elements, in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


class Transform(NamedTuple):
    """What a kernel is made for. A signal has 1 or 2 `parts`. A `onesided` spectrum leaves out its mirror image.

    If it `may_convolve`, the length need be no product of the `radices`, which then include 2.
    It computes in the type `precision`.
    """

    dtype: DType
    precision: DType
    parts: int
    inverse: bool
    onesided: bool
    windowed: bool
    radices: tuple[int, ...]
    may_convolve: bool
    lanes: int

    @property
    def result_parts(self) -> int:
        return 1 if self.inverse and self.onesided else 2


class _Complex(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: "_Complex") -> "_Complex":
        real = multiply_add(self.real, other.real, -(self.imaginary * other.imaginary))
        return _Complex(real, multiply_add(self.real, other.imaginary, self.imaginary * other.real))

    def scaled(self, factor: ValueOrNumber) -> "_Complex":
        return _Complex(self.real * factor, self.imaginary * factor)

    def plus_scaled(self, other: "_Complex", factor: float) -> "_Complex":
        return _Complex(*(multiply_add(term, factor, total) for total, term in zip(self, other, strict=True)))

    def turned(self) -> "_Complex":
        """Times minus i."""
        return _Complex(self.imaginary, -self.real)


class _Array(NamedTuple):
    """Complex vectors in memory: the lanes of a real part, then those of its imaginary part."""

    start: Value
    dtype: DType
    lanes: int

    def get(self, index: Integer) -> _Complex:
        load = self.start.writer.load
        return _Complex(*(load(self.start, self.dtype, (index * 2 + part) * self.lanes, self.lanes) for part in (0, 1)))

    def put(self, index: Integer, number: _Complex) -> None:
        for part, value in enumerate(number):
            self.start.writer.store(value.splat(self.lanes), self.start, (index * 2 + part) * self.lanes)

    def clear(self, first: Integer, stop: Integer) -> None:
        zero = self.start.writer.constant(0, self.dtype)
        with self.start.writer.loop(first, stop) as index:
            self.put(index, _Complex(zero, zero))

    def lane(self, lane: Integer) -> Value:
        return self.start.writer.element(self.start, self.dtype, lane)


class _Circle(NamedTuple):
    """`size` points of the unit circle: all their cosines, then all their sines. Each is read as a `dtype`."""

    start: Value
    size: Value
    dtype: DType

    def get(self, index: Integer) -> _Complex:
        load = self.start.writer.load
        return _Complex(*(load(self.start, FLOAT64, at).cast(self.dtype) for at in (index, self.size + index)))


def _circle_function(target: Target) -> Writer:
    """circle(points, count) makes a `_Circle` of the angles that stand in its first half."""
    writer = Writer(target, "circle", (POINTER, INT64))
    points, count = writer.parameters
    for start, lanes in in_vectors(writer, FLOAT64, count):
        angles = writer.load(points, FLOAT64, start, lanes)
        writer.store(cos(angles), points, start)
        writer.store(sin(angles), points, count + start)
    writer.ret(0)
    return writer


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """The transform of 2 or 4 numbers, or of an odd count of them."""
    radix = len(x)
    if radix == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if radix == 4:
        even, odd = _butterfly(x[::2]), _butterfly(x[1::2])
        turned = odd[1].turned()
        return [even[0].plus(odd[0]), even[1].plus(turned), even[0].minus(odd[0]), even[1].minus(turned)]
    pairs = range(1, radix // 2 + 1)
    sums = {j: x[j].plus(x[-j]) for j in pairs}
    differences = {j: x[j].minus(x[-j]).turned() for j in pairs}
    results = [reduce(_Complex.plus, sums.values(), x[0])] * radix
    for k in pairs:
        angle = 2 * math.pi * k / radix
        cosines = x[0].plus_scaled(sums[1], math.cos(angle))
        sines = differences[1].scaled(math.sin(angle))
        for j in pairs[1:]:
            angle = 2 * math.pi * (j * k % radix) / radix
            cosines = cosines.plus_scaled(sums[j], math.cos(angle))
            sines = sines.plus_scaled(differences[j], math.sin(angle))
        results[k] = cosines.plus(sines)
        results[-k] = cosines.minus(sines)
    return results


def _passes_function(target: Target, transform: Transform) -> Writer:
    """passes(data, spare, roots, length) transforms `data`. Each pass goes from one array to the other."""
    writer = Writer(target, "passes", (POINTER, POINTER, POINTER, INT64))
    data, spare, points, length = writer.parameters
    source = writer.variable(data)
    other = writer.variable(spare)
    dtype, lanes = transform.precision, transform.lanes
    roots = _Circle(points, length, dtype)
    done = writer.variable(writer.integer(1))
    left = writer.variable(length)
    for radix in transform.radices:
        with writer.while_(lambda radix=radix: left.get().binary("rem", radix).binary("eq", 0)):  # type: ignore[misc]
            left.set(left.get() / radix)
            x = _Array(source.get(), dtype, lanes)
            y = _Array(other.get(), dtype, lanes)
            stride = done.get()
            gap = length / radix
            with writer.loop(0, left.get()) as group:
                first = stride * group
                twiddles = [roots.get(first * k) for k in range(1, radix)]
                with writer.loop(0, stride) as offset:
                    plain, *others = _butterfly([x.get(first + gap * j + offset) for j in range(radix)])
                    for k, number in enumerate((plain, *map(_Complex.times, others, twiddles))):
                        y.put(first * radix + stride * k + offset, number)
            done.set(stride * radix)
            source.set(y.start)
            other.set(x.start)
    with writer.when(source.get().binary("ne", data)):
        copy_elements(spare, data, dtype, length * (2 * lanes))
    writer.ret(0)
    return writer


@cache
def fourier_kernel(target: Target, transform: Transform) -> Code:
    """Each of `rows` signals of `samples` has `frames` that are a `step` apart.

    Of each frame, `given` samples are read and filled up to `length`, and `bins` results are kept.
    """
    writer = _Kernel(new_kernel(target), transform).write()
    return writer.compile(_circle_function(target), _passes_function(target, transform))


class _Kernel:
    def __init__(self, writer: Writer, transform: Transform) -> None:
        self.writer = writer
        self.transform = transform
        sizes = (argument(writer, position) for position in range(7))
        self.rows, self.samples, self.frames, self.step, self.given, self.length, self.bins = sizes
        pointers = (writer.pointer(argument(writer, position)) for position in range(7, 15))
        self.signals, self.window, self.result, self.roots, chirp, *arrays = pointers
        self.data, self.spare, self.filter = (_Array(start, transform.precision, transform.lanes) for start in arrays)
        self.chirp = _Circle(chirp, self.length, transform.precision)
        self.padded = self._padded_length() if transform.may_convolve else self.length

    def write(self) -> Writer:
        writer = self.writer
        lanes = self.transform.lanes
        total = self.rows * self.frames
        with writer.loop(0, self.padded) as index:
            writer.store(_angle(writer.integer(index), self.padded), self.roots, index)
        writer.call("circle", [self.roots, self.padded])
        if self.transform.may_convolve:
            with writer.when(self.padded > self.length):
                self._prepare_convolution()
        with writer.loop(0, total, lanes) as first:
            count = (total - first).intrinsic("smin", lanes)
            self.data.clear(0, self.padded)
            with writer.loop(0, count) as lane:
                self._read(writer.integer(first) + lane, self.data.lane(lane))
            if self.transform.inverse and self.transform.onesided:
                self._mirror()
            if self.transform.inverse:
                self._conjugate(1)
            with writer.when(self.padded.binary("eq", self.length)):
                self._passes(self.data)
            if self.transform.may_convolve:
                with writer.when(self.padded > self.length):
                    self._convolve()
            if self.transform.inverse:
                self._conjugate(1 / self.length.cast(self.transform.precision))
            elif self.transform.parts == 1:
                self._make_ends_real()
            with writer.loop(0, count) as lane:
                self._give(self.data.lane(lane), writer.integer(first) + lane)
        writer.ret(GO_ON)
        return writer

    def _padded_length(self) -> Value:
        """The length itself if the radices make it, and otherwise a power of two below four times that."""
        writer = self.writer
        left = writer.variable(self.length)
        power = writer.variable(writer.integer(1))
        for radix in self.transform.radices:
            with writer.while_(lambda radix=radix: left.get().binary("rem", radix).binary("eq", 0)):  # type: ignore[misc]
                left.set(left.get() / radix)
        with writer.while_(lambda: power.get() < self.length * 2):
            power.set(power.get() * 2)
        return (left.get() > 1).select(power.get(), self.length)

    def _passes(self, array: _Array) -> None:
        self.writer.call("passes", [array.start, self.spare.start, self.roots, self.padded])

    def _read(self, frame: Value, lane: Value) -> None:
        writer = self.writer
        dtype = self.transform.dtype
        parts = self.transform.parts
        lanes = self.transform.lanes
        start = frame / self.frames * self.samples + frame.binary("rem", self.frames) * self.step
        signal = writer.element(self.signals, dtype, start * parts)
        with writer.loop(0, self.given) as index:
            for part in range(parts):
                value = writer.load(signal, dtype, index * parts + part).cast(self.transform.precision)
                if self.transform.windowed:
                    value *= writer.load(self.window, self.transform.precision, index)
                writer.store(value, lane, (index * 2 + part) * lanes)

    def _give(self, lane: Value, frame: Value) -> None:
        writer = self.writer
        dtype = self.transform.dtype
        parts = self.transform.result_parts
        result = writer.element(self.result, dtype, frame * self.bins * parts)
        with writer.loop(0, self.bins) as index:
            for part in range(parts):
                value = writer.load(lane, self.transform.precision, (index * 2 + part) * self.transform.lanes)
                writer.store(value.cast(dtype), result, index * parts + part)

    def _mirror(self) -> None:
        self._make_ends_real()
        with self.writer.loop(1, (self.length + 1) / 2) as index:
            number = self.data.get(index)
            self.data.put(self.length - index, _Complex(number.real, -number.imaginary))

    def _make_ends_real(self) -> None:
        """The bins that are their own mirror images. Rounding must not decide the sign of their phase."""
        zero = self.writer.constant(0, self.transform.precision)
        for index in (0, (self.length & 1).binary("eq", 0).select(self.length / 2, 0)):
            self.data.put(index, _Complex(self.data.get(index).real, zero))

    def _conjugate(self, factor: ValueOrNumber) -> None:
        """The inverse transform is the forward one between two conjugations, divided by the length."""
        with self.writer.loop(0, self.length) as index:
            number = self.data.get(index).scaled(factor)
            self.data.put(index, _Complex(number.real, -number.imaginary))

    def _prepare_convolution(self) -> None:
        """The chirp is exp(-i pi k**2 / length), and the filter is the transform of its conjugate."""
        writer = self.writer
        square = self.writer.variable(self.writer.integer(0))
        period = self.length * 2
        share = 1 / self.padded.cast(self.transform.precision)
        with writer.loop(0, self.length) as index:
            writer.store(_angle(square.get(), period), self.chirp.start, index)
            following = square.get() + index * 2 + 1
            square.set((following < period).select(following, following - period))
        writer.call("circle", [self.chirp.start, self.length])
        self.filter.clear(0, self.padded)
        with writer.loop(0, self.length) as index:
            point = self.chirp.get(index).scaled(share)
            for place in (index, self._opposite(index)):
                self.filter.put(place, _Complex(point.real, -point.imaginary))
        self._passes(self.filter)

    def _convolve(self) -> None:
        writer, data = self.writer, self.data
        with writer.loop(0, self.length) as index:
            data.put(index, data.get(index).times(self.chirp.get(index)))
        self._passes(data)
        with writer.loop(0, self.padded) as index:
            data.put(index, data.get(index).times(self.filter.get(index)))
        self._passes(data)
        # What is read lies past all that is written, but for the first.
        with writer.loop(0, self.length) as index:
            data.put(index, data.get(self._opposite(index)).times(self.chirp.get(index)))

    def _opposite(self, index: Integer) -> Value:
        return (self.padded - index) & (self.padded - 1)


def _angle(steps: Value, period: Value) -> Value:
    """Clockwise, and within half a turn of zero, where an angle is the most exact."""
    nearest = (steps * 2 > period).select(steps - period, steps)
    return nearest.cast(FLOAT64) * (-2 * math.pi / period.cast(FLOAT64))
