"""Every function of the library, traced, against its eager result."""

import contextlib

import pytest

import lanewise as lw
from lanewise.testing.conformance.cases import CASES
from lanewise.testing.conformance.draws import Draw
from tests.graph.helpers import assert_as_eager

DTYPES = {"b": lw.bool, "i": lw.int32, "u": lw.uint8, "f": lw.float64, "c": lw.complex128}
# For some arguments, the shapes in these depend on values.
MAY_BE_REFUSED = ("nonzero", "unique", "isin", "repeat", "getitem", "setitem")


@pytest.mark.parametrize("name", CASES)
def test_traced_as_eager(name):
    for seed, kind in enumerate(CASES[name].kinds * 2):

        def call(seed=seed, kind=kind):
            return CASES[name].call(lw, Draw(seed, DTYPES[kind], "tensor"))

        # The inputs are constants here, so folding would leave nothing to fuse.
        traced = lw.function(call, passes={"constant_folding": False}, strict=True)
        refusals = [lw.errors.TracingError] * name.startswith(MAY_BE_REFUSED)
        with contextlib.suppress(*refusals):
            assert_as_eager(call, traced=traced, calls=1, atol=1e-12)
