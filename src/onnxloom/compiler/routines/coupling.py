"""The method of `kernels.ml.coupling`, one row at a time."""

from functools import cache

from onnxloom.compiler.llvm.values import FLOAT64, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target

_LEAST_ROUNDS = 100


class _Floats:
    def __init__(self, base: Value, first: Integer) -> None:
        self.writer = base.writer
        self.start = base.writer.element(base, FLOAT64, first)

    def __getitem__(self, index: Integer) -> Value:
        return self.writer.load(self.start, FLOAT64, index)

    def __setitem__(self, index: Integer, value: Value) -> None:
        self.writer.store(value, self.start, index)


@cache
def coupling_kernel(target: Target, tolerance: float) -> Code:
    writer = new_kernel(target)
    rows, classes, *addresses = (argument(writer, position) for position in range(5))
    wins, result, scratch = map(writer.pointer, addresses)
    slope = _Floats(scratch, 0)
    form = _Floats(scratch, classes)
    count = classes.cast(FLOAT64)
    with writer.loop(0, rows) as row:
        _fill_form(_Floats(wins, ((classes * (classes - 1)) >> 1) * row), classes, form)
        p = _Floats(result, classes * row)
        rounds_left = writer.variable(classes.intrinsic("smax", _LEAST_ROUNDS))
        with writer.loop(0, classes) as one:
            p[one] = 1 / count
        with writer.while_(lambda: rounds_left.get() > 0):
            value = _fill_slope(form, classes, p, slope)
            error = writer.variable(writer.constant(0, FLOAT64))
            with writer.loop(0, classes) as one:
                distance = (slope[one] - value).intrinsic("fabs")
                error.set((distance > error.get()).select(distance, error.get()))
                p[one] = value.is_nan().select(value, p[one])
            goes_on = error.get().binary("ge", tolerance / count)
            with writer.when(goes_on):
                _descend(form, classes, p, slope, value)
            rounds_left.set((rounds_left.get() - 1) * goes_on.cast(INT64))
    writer.ret(GO_ON)
    return writer.compile()


def _fill_form(wins: _Floats, classes: Value, form: _Floats) -> None:
    writer = classes.writer
    with writer.loop(0, classes) as one:
        form[(classes + 1) * one] = writer.constant(0, FLOAT64)
    pair = writer.variable(writer.integer(0))
    with writer.loop(0, classes) as first, writer.loop(first + 1, classes) as second:
        win = wins[pair.get()]
        loss = 1 - win
        form[classes * first + second] = form[classes * second + first] = -win * loss
        form[(classes + 1) * first] += loss * loss
        form[(classes + 1) * second] += win * win
        pair.set(pair.get() + 1)


def _fill_slope(form: _Floats, classes: Value, p: _Floats, slope: _Floats) -> Value:
    """Gives the form's value at `p`."""
    writer = classes.writer
    zero = writer.constant(0, FLOAT64)
    value = writer.variable(zero)
    with writer.loop(0, classes) as one:
        total = writer.variable(zero)
        with writer.loop(0, classes) as other:
            total.set(total.get() + form[classes * one + other] * p[other])
        slope[one] = total.get()
        value.set(value.get() + p[one] * total.get())
    return value.get()


def _descend(form: _Floats, classes: Value, p: _Floats, slope: _Floats, first_value: Value) -> None:
    writer = classes.writer
    value = writer.variable(first_value)
    with writer.loop(0, classes) as one:
        own = form[(classes + 1) * one]
        change = (value.get() - slope[one]) / own
        shrink = 1 / (1 + change)
        value.set((value.get() + change * (change * own + 2 * slope[one])) * shrink * shrink)
        p[one] += change
        with writer.loop(0, classes) as other:
            slope[other] = (slope[other] + change * form[classes * one + other]) * shrink
            p[other] *= shrink
