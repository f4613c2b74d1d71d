"""Levels of processor for the tests of products."""

import numpy as np
import pytest

from onnxloom.compiler.targets import target
from onnxloom.compiler.targets.levels import LEVELS, DotProduct, PairSum
from onnxloom.runtime import programs

# This processor stands in for others: LLVM cuts wide vectors up, and the dot products take their portable form.
STAND_INS = {"wide": (64, 32, np.uint8), "narrow": (16, 32, np.int8), "pairs": (16, 32, np.int16)}
STAND_INS["saturating"] = (64, 32, np.int16)


@pytest.fixture(params=["own", *STAND_INS])
def level(request, monkeypatch):
    if request.param != "own":
        size, registers, part = STAND_INS[request.param]
        own = target.host_target()
        made = own.abilities._replace(
            vector_bytes=size,
            vector_registers=registers,
            dot_product=DotProduct(part),
            int16_dot_product=DotProduct(np.int16),
            has_inline_assembly=False,
            pair_sum=PairSum() if request.param == "saturating" else None,
        )
        monkeypatch.setitem(LEVELS, request.param, made)
        monkeypatch.setattr(programs, "host_target", lambda: own._replace(level=request.param))
