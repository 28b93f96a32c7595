"""The op library against NumPy in double precision, on seeded shapes, strides and values."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pytest

import lanewise as lw
from lanewise.plugin_api.dtypes import DType
from lanewise.testing.conformance.cases import CASES
from lanewise.testing.conformance.draws import Draw
from lanewise.testing.conformance.samples import assert_holds, sample
from lanewise.testing.references import reference

_TOLERANCE_IN_EPSILONS = {2: 1, 4: 64, 8: 64}


class OpTests:
    op_dtypes: Collection[str] | None = None
    """Names of the dtypes to test ops with; None means all that the device declares."""

    op_seeds: int = 8
    """How many calls are drawn for each function and dtype."""

    @pytest.mark.parametrize("function", CASES)
    def test_function_matches_numpy(self, device: lw.Device, function: str) -> None:
        passed, lack = 0, "no dtype that it takes"
        for dtype in self._dtypes(device, CASES[function].kinds):
            for seed in range(self.op_seeds):
                try:
                    check_case(function, dtype, seed)
                    passed += 1
                except (lw.errors.NoKernelError, lw.errors.UnsupportedDTypeError) as error:
                    lack = str(error).partition(". ")[0]
                except AssertionError as error:
                    pytest.fail(f"{function} of {dtype}, seed {seed}: {error}")
        if not passed:
            pytest.skip(f"{device} cannot run {function}: {lack}")

    def test_reductions_keep_nan(self, device: lw.Device) -> None:
        for dtype in self._dtypes(device, "f", needed=("Add", "Less", "Equal", "Where")):
            rows = lw.asarray([np.roll([np.nan, -1, 0, 1], i) for i in range(4)], dtype=dtype)
            for function in (lw.sum, lw.min, lw.max):
                assert np.isnan(function(rows, axis=1).numpy()).all()
            for find in (lw.argmin, lw.argmax):
                assert find(rows, axis=1).tolist() == [0, 1, 2, 3]

    def test_an_overlapping_write_reads_first(self, device: lw.Device) -> None:
        for dtype in self._dtypes(device, "biufc", needed=("Add",)):
            array = sample((40, 40), dtype)
            tensor = lw.asarray(array, copy=True)
            tensor += tensor.T
            tensor[1:] = tensor[:-1]
            array = array + array.T
            array[1:] = array[:-1].copy()
            lw.testing.assert_close(tensor, array)

    def test_random_numbers_are_those_of_the_host(self, device: lw.Device) -> None:
        for dtype in self._dtypes(device, "f", needed=("Multiply", "BitwiseAnd", "Sqrt")):
            for draw in (lw.random.Generator.uniform, lw.random.Generator.normal):
                ours, hosts = (
                    draw(lw.random.Generator(2**63 + 7, 2**32 - 9), 500, dtype=dtype, device=where)
                    for where in (device, "cpu")
                )
                assert_holds(ours, hosts.numpy())

    def _dtypes(self, device: lw.Device, kinds: str, needed: Collection[str] = ()) -> list[DType]:
        for op in needed:
            if not lw.get_op(op).can_run_on(device):
                pytest.skip(f"{device} has no kernel for {op}")
        wanted = [x for x in device.dtypes if self.op_dtypes is None or x.name in self.op_dtypes]
        return [dtype for dtype in wanted if dtype.kind.replace("V", "f") in kinds]


def check_case(function: str, dtype: DType, seed: int) -> None:
    """Compare one call on the default device with NumPy: its shapes, dtypes and values."""
    call = CASES[function].call
    results = _flat(call(lw, Draw(seed, dtype, "tensor")))
    with warnings.catch_warnings(action="ignore"):
        # In double precision, the next float is another one.
        mode = "array" if function == "nextafter" else "wide"
        values = _flat(call(reference, Draw(seed, dtype, mode)))
        # NumPy has float16's rules for bfloat16 only in part.
        stand_in = lw.float16 if dtype is lw.bfloat16 else dtype
        typed = _flat(call(reference, Draw(seed, stand_in, "array")))
        for result, expected, like in zip(results, values, typed, strict=True):
            assert result.device is lw.device()
            like = np.asarray(like).dtype
            assert result.dtype == (dtype if like == stand_in else like)
            _assert_near(result, np.asarray(expected).astype(result.dtype))


def _assert_near(result: lw.Tensor, expected: Any) -> None:
    tolerance = 0.0
    if result.dtype.kind not in "biu":
        info = lw.finfo(result)
        tolerance = info.eps * _TOLERANCE_IN_EPSILONS[info.bits // 8]
    lw.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def _flat(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
