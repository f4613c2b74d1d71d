"""The windows and the filter bank that go with Fourier transforms. They are worked out in float64."""

import math
from collections.abc import Sequence

from onnxloom.compiler.formulas import Expr, Position, index_value
from onnxloom.compiler.lowering.casts import converted, native_type
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import check, measured, only_element, only_entry, within_limit
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, lowering


def _cosine_window(size: Operand, terms: Sequence[float], periodic: int, datatype: int, measure: Measure) -> Operand:
    builder = size.builder
    dtype = native_type(datatype)
    length = measured(only_entry(size, "size"), builder, measure)
    period = index_value(length if periodic else length - 1).cast(FLOAT64)

    def element(at: Position) -> Expr:
        # A symmetric window of one point is all centre.
        angle = (period > 0).select(index_value(at[0]).cast(FLOAT64) * (2 * math.pi / period), math.pi)
        waves = (term * (angle * order).apply("cos") for order, term in enumerate(terms[1:], 1))
        return converted(sum(waves, angle.like(terms[0])), dtype)

    return within_limit(builder.compute([length], element))


@lowering("HannWindow")
def hann_window(size: Operand, *, periodic: int, output_datatype: int, measure: Measure) -> Operand:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype, measure)


@lowering("HammingWindow")
def hamming_window(
    size: Operand,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    measure: Measure,
) -> Operand:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype, measure)


@lowering("BlackmanWindow")
def blackman_window(size: Operand, *, periodic: int, output_datatype: int, measure: Measure) -> Operand:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype, measure)


@lowering("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Operand,
    dft_length: Operand,
    sample_rate: Operand,
    lower: Operand,
    upper: Operand,
    *,
    output_datatype: int,
    measure: Measure,
) -> Operand:
    builder = lower.builder
    dtype = native_type(output_datatype)
    bands, length = (measured(only_entry(x, "size"), builder, measure) for x in (num_mel_bins, dft_length))
    rate, low, high = (only_element(x, "frequency").cast(FLOAT64) for x in (sample_rate, lower, upper))
    bins, points, steps = (index_value(size).cast(FLOAT64) for size in (length // 2 + 1, length + 1, bands + 2))
    rises = low.apply("ge", 0).apply("and", low.apply("le", high))
    check(builder, rate > 0, rises, (high * points / rate).apply("floor").apply("le", bins))

    def edge(at: Position) -> Expr:
        """Triangles stand on whole bins. Equal steps in mels are equal ratios of 700 Hz plus the frequency."""
        growth = ((high + 700) / (low + 700)).apply("log") * index_value(at[0]).cast(FLOAT64) / steps
        return (points * (low + (low + 700) * growth.apply("expm1")) / rate).apply("floor")

    edges = within_limit(builder.compute([bands + 2], edge))

    def weight(at: Position) -> Expr:
        index = index_value(at[0]).cast(FLOAT64)
        left, peak, right = (edges.at([at[1] + shift]) for shift in range(3))
        slope = (index < peak).select((index - left) / (peak - left), (right - index) / (right - peak))
        return converted(index.apply("eq", peak).select(1, slope.apply("max", 0)), dtype)

    return within_limit(builder.compute((length // 2 + 1, bands), weight))
