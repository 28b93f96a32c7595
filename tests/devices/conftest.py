import pytest

import lanewise as lw


@pytest.fixture(params=[("cpu", "cpu"), ("sim:0", "sim:1"), ("sim:1", "cpu")], ids="+".join)
def pair(request, registrations):
    device = lw.parallel_device(request.param)
    yield device
    device.synchronize()


@pytest.fixture
def cpus(registrations):
    return lw.parallel_device(["cpu"] * 3)
