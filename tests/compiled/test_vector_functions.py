"""The generated elementary functions, against wider arithmetic."""

import numpy as np
import pytest
from scipy import special

from onnxloom.compiler.targets.target import host_target
from onnxloom.runtime import programs
from support.models import parse
from support.native import check_native

EXACT = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": special.erf, "Sigmoid": lambda x: 1 / (1 + np.exp(-x))}
EXACT |= {"Expm1": np.expm1, "Log1p": np.log1p, "Sinh": np.sinh, "Cosh": np.cosh}
EXACT |= {"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan}
EXACT |= {"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh}
CASES = [(op, dtype) for op in EXACT for dtype in (np.float32, np.float64) if (op, dtype) != ("Erf", np.float64)]


def probes(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = rng.integers(0, 256, 50_000 * info.bits // 8, np.uint8).view(dtype)
    edges = [0, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, 1, np.log(info.max)]
    spread = [rng.uniform(-scale, scale, 20_000) for scale in (1e-3, 1, 5, 110, 750)]
    # Near a multiple of a quarter turn, reducing an angle loses the most.
    spread.append(np.rint(2 ** rng.uniform(0, 29, 20_000)) * (np.pi / 2))
    x = np.concatenate([any_bits, np.concatenate([edges, 1 + spread[0], *spread]).astype(dtype)])
    return np.concatenate([x, -x])


@pytest.mark.parametrize(("op_type", "dtype"), CASES)
def test_within_three_ulp_with_nan_and_infinities_kept(op_type, dtype):
    wider = np.float64 if dtype == np.float32 else np.longdouble
    if np.finfo(wider).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no float wider than float64")
    name, x = "float" if dtype == np.float32 else "double", probes(dtype)
    session = check_native(parse(f"g ({name}[N] X) => ({name}[N] Y) {{ Y = {op_type}(X) }}", 29), {"X": x})
    (got,) = session.run(None, {"X": x})
    with np.errstate(all="ignore"):
        exact = EXACT[op_type](x.astype(wider))
        rounded = exact.astype(dtype)
        ordinary = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
        assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[ordinary].max() <= (4 if op_type == "Tan" else 3)
    at_zero = (x == 0) & ordinary
    assert got[at_zero].tobytes() == rounded[at_zero].tobytes()


@pytest.mark.parametrize("exponent", [1 / 3, -0.7, 2.5, -3.9, 4, -3, 13, -40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_power_within_four_ulp(exponent, dtype):
    name, x = "float" if dtype == np.float32 else "double", probes(dtype)
    model = parse(f"g ({name}[N] X) => ({name}[N] Y) {{ Y = Pow(X, e) }}", e=dtype(exponent))
    (got,) = check_native(model, {"X": x}).run(None, {"X": x})
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.longdouble), dtype(exponent)).astype(dtype)
        ordinary = np.isfinite(want)
        np.testing.assert_array_equal(got[~ordinary], want[~ordinary])
        assert (np.abs(got - want) / np.spacing(np.abs(want)))[ordinary].max() <= 4


def special_pairs(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, 0.5, 1, 2, 3, 2.5, 2**23 + 1, info.max, info.smallest_subnormal, np.inf, np.nan], dtype)
    return [grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)]


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_power_within_one_ulp(dtype):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no float wider than float64")
    name, rng = "float" if dtype == np.float32 else "double", np.random.default_rng(1)
    session = check_native(parse(f"g ({name}[N] X, {name}[N] E) => (Y) {{ Y = Pow(X, E) }}"))
    x = np.abs(probes(dtype)[::4])
    with np.errstate(all="ignore"):
        e = (rng.uniform(-1.1, 1.05, x.size) * np.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
        x, e = (np.concatenate(parts) for parts in zip((x, e), special_pairs(dtype), strict=True))
        (got,), exact = session.run(None, {"X": x, "E": e}), np.power(x.astype(np.longdouble), e)
        rounded = exact.astype(dtype)
        ordinary = np.isfinite(rounded) & (exact != 0)
        assert_same_bits(got[~ordinary], rounded[~ordinary])
        assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[ordinary].max() <= 1.1
    x, e = (grid.ravel().astype(dtype) for grid in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    np.testing.assert_array_equal(session.run(None, {"X": x, "E": e})[0], x.astype(int) ** e.astype(int))


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_is_exact(dtype, fmod):
    name, a = "float" if dtype == np.float32 else "double", probes(dtype)[::8]
    with np.errstate(all="ignore"):
        b = (a * 2 ** np.random.default_rng(1).uniform(-30, 2, a.size)).astype(dtype)
        a, b = (np.concatenate(parts) for parts in zip((a, b), (a, b[::-1]), special_pairs(dtype), strict=True))
        want = (np.fmod if fmod else np.remainder)(a, b)
    session = check_native(parse(f"g ({name}[N] A, {name}[N] B) => (Y) {{ Y = Mod <fmod = {fmod}> (A, B) }}", 28))
    assert_same_bits(session.run(None, {"A": a, "B": b})[0], want)


@pytest.mark.parametrize("is_fused", [True, False])
def test_erf_plus_one_as_gelu_has_it(monkeypatch, is_fused):
    if not is_fused and host_target().architecture == "x86_64":
        monkeypatch.setattr(programs, "host_target", lambda: host_target()._replace(level="baseline"))
    x = probes(np.float32)
    model = parse("g (float[N] X) => (Y) { e = Erf(X) Y = Add(e, one) }", one=np.float32(1))
    (got,) = check_native(model, {"X": x}).run(None, {"X": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, special.erfc(-x.astype(np.float64)), rtol=0, atol=2.5e-7)
    (plain,) = check_native(parse("g (float[N] X) => (Y) { Y = Erf(X) }"), {"X": x}).run(None, {"X": x})
    assert (plain[x > 4] == 1).all() and not got[x < -4].any() and (got[x > 4] == 2).all() and (got[x == 0] == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax_keeps_its_smallest_shares(dtype):
    name, gaps = "float" if dtype == np.float32 else "double", np.append(np.linspace(40, 900, 4000), np.inf)
    x = np.stack([np.zeros_like(gaps), -gaps], axis=1).astype(dtype)
    model = parse(f"g ({name}[N, 2] X) => (Y) {{ Y = Softmax(X) }}")
    check_native(model, {"X": x}, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).smallest_subnormal)
