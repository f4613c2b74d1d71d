"""The values that bitsandbytes' codes of 4 bits stand for, as shares of a block's largest magnitude."""

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# Quantiles of a normal distribution.
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
# By the `quant_type` of MatMulBnb4.
CODEBOOKS: dict[int, tuple[float, ...]] = {0: (*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES)), 1: _NF4}
