import pytest

from lanewise.testing.conformance import DeviceConformance


class TestCpu(DeviceConformance):
    device_name = "cpu"


class TestSim(DeviceConformance):
    device_name = "sim"
    # Each dtype is compiled anew; tests/kernels has the others.
    op_dtypes = ("float32", "int32")


@pytest.mark.card
class TestCuda(DeviceConformance):
    device_name = "cuda"
    op_dtypes = TestSim.op_dtypes
