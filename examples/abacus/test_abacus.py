import pytest

import lanewise as lw
from lanewise.testing.conformance import DeviceConformance


class TestAbacus(DeviceConformance):
    device_name = "abacus"


@pytest.mark.parametrize("device", ["abacus", "cpu"])
def test_clamp(device):
    x = lw.asarray([-1, 0.5, 7], dtype=lw.float32, device=device)
    assert lw.get_op("Clamp")(x, high=2).numpy().tolist() == [0, 0.5, 2]


@pytest.mark.parametrize(("high", "ops"), [(2, ["Clamp"]), (-3, ["Maximum", "Minimum"])])
def test_the_optimizer_uses_clamp_where_that_is_the_same(high, ops):
    def limited(x):
        return lw.minimum(lw.maximum(x, 0), high)

    x = lw.asarray([-1, 0.5, 7], dtype=lw.float32, device="abacus")
    traced = lw.function(limited, strict=True)
    assert [node.op_name for node in traced.graph(x).nodes if not node.is_free] == ops
    assert traced(x).tolist() == limited(x).tolist()
