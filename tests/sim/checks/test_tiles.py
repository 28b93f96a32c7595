"""An unwritten element of a tile spoils just the results that a NaN there would."""

import functools
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from tests.sim.execution.kernels import line_of
from tests.sim.hopper import test_products as products

SHAPES = {
    "halves": (16, 16, 16),
    "wide_halves": (8, 32, 16),
    "singles": (16, 16, 8),
    "doubles": (8, 8, 4),
    "with_mma": (16, 8, 8),
    "with_wgmma": (64, 8, 16),
}


@functools.cache
def module():
    return lw.RawModule(path=Path(__file__).with_name("tiles.cu"), options=["-arch=sm_90a"])


def multiply(name, wanted, which=-1, hole=-1, one=1, check="all"):
    out, threads = np.zeros(wanted.shape, np.float32), 128 if name == "with_wgmma" else 32
    with lw.sim.checks(check):
        arguments = wanted.astype(np.int32), which, hole, one, lw.empty(1024, dtype=np.int32)
        module().get_function(name)[1, threads](out, *arguments)
    return out


@pytest.mark.parametrize("name", SHAPES)
def test_a_hole_spoils_its_row_its_column_or_its_element(each_form_if_slow, name):
    (m, n, k), rng = SHAPES[name], np.random.default_rng(0)
    for which in (0, 1, 2) * 4:
        a, b, c = tiles = np.ones((m, k)), np.ones((k, n)), np.ones((m, n))
        tiles[which].flat[hole := int(rng.integers(tiles[which].size))] = np.nan
        spoiled = np.isnan(a @ b + c)
        np.testing.assert_array_equal(multiply(name, ~spoiled, which, hole), ~spoiled * (k + 1))
        one = np.arange(m * n).reshape(m, n) == rng.choice(np.flatnonzero(spoiled))
        with pytest.raises(lw.errors.KernelFault, match="nothing wrote") as caught:
            multiply(name, one, which, hole)
        assert "abc"[which] in line_of(caught.value).partition("//")[2]


def test_a_product_of_a_warpgroup_that_overflows(each_form_if_slow):
    def run(factor, addend):
        case = products.Case("m64n8k16.f16.f16.f16", 32, 32)
        (words, code, image, descriptors), _ = case.prepare()
        image.view(np.float16)[:], words.view(np.float16)[:, 10:] = factor, addend
        with lw.sim.checks("nan"):
            return products.run(words, 2 * code + products.WAIT, image, descriptors).view("e")[
                :, 10:
            ]

    assert (run(8, 0) == 2048).all()
    assert np.isinf(run(np.inf, 0)).all()
    assert np.isinf(run(1, np.inf)).all()
    with pytest.raises(lw.errors.KernelFault, match="makes a NaN or an infinity"):
        run(100, 0)


def test_a_product_that_overflows(sim):
    everything = np.ones((8, 32), bool)
    assert (multiply("wide_halves", everything, one=8, check="nan") == 1032).all()
    assert np.isinf(multiply("wide_halves", everything, one=np.inf, check="nan")).all()
    with pytest.raises(lw.errors.KernelFault, match="makes a NaN or an infinity") as caught:
        multiply("wide_halves", everything, one=100, check="nan")
    assert "// product" in line_of(caught.value)
