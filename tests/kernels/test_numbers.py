"""Every conversion, and the identities of reductions, each in one kernel."""

import numpy as np

from lanewise.plugin_api import dtypes
from tests.kernels.evaluation import evaluate
from tests.kernels.reference import assert_within, random, unchecked, wide

pytestmark = unchecked

COUNT = 32


def convertible(source, target):
    """Return values whose conversion is defined: floats must be within an integer's range."""
    values = random((COUNT,), source)
    if source.kind not in "biu":
        values = wide(values) * 30
        ties = [0, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 2**-11 + 2**-40, 1e-7]
        values[: len(ties)] = ties
        if target.kind in "iu":
            values = np.abs(values) if target.kind == "u" else values
        else:
            values[-4:] = np.inf, np.nan, 65520, -1e30
    return values.astype(source)


def test_every_conversion(gpu):
    pairs = [
        (source, target)
        for source in dtypes.ALL
        for target in dtypes.ALL
        if source.kind != "c" or target.kind in "cb"
    ]
    with np.errstate(all="ignore"):
        inputs = [convertible(*pair) for pair in pairs]
        jobs = [("a", [a], target) for a, (_, target) in zip(inputs, pairs, strict=True)]
        for result, a in zip(evaluate(jobs), inputs, strict=True):
            expected = wide(a.astype(result.dtype))
            np.testing.assert_array_equal(wide(result), expected, f"{a.dtype} to {result.dtype}")


def test_no_value_is_beyond_the_highest_or_the_lowest(gpu):
    jobs = [
        (f"{function}(a, {limit}<decltype(a)>())", [random((COUNT,), dtype)], dtype)
        for dtype in dtypes.BOOLEAN + dtypes.INTEGER + dtypes.FLOATING
        for function, limit in (("minimum", "highest"), ("maximum", "lowest"))
    ]
    for result, (_, (array,), _) in zip(evaluate(jobs), jobs, strict=True):
        assert_within(result, wide(array), ulps=0)
