import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw


def mixed_sum(dtype):
    return lw.ones(2, dtype=dtype, device="cpu") + lw.ones(2, dtype=dtype, device="sim")


@pytest.mark.parametrize(
    ("policy", "dtype", "copies"),
    [
        ("explicit", lw.int32, False),
        ("silent", lw.float32, True),
        ("silent_for_int32", lw.int32, True),
        ("silent_for_int32", lw.float32, False),
    ],
)
def test_policies(policy, dtype, copies):
    with lw.placement(policy), warnings.catch_warnings(action="error"):
        if copies:
            result = mixed_sum(dtype)
            assert (result.numpy().tolist(), result.device) == ([2, 2], lw.device("sim"))
        else:
            with pytest.raises(ValueError, match=r"Add: input 0 \('x1'\) is on cpu:0 .* sim:0"):
                mixed_sum(dtype)


def test_the_default_warns_at_the_users_line():
    with pytest.warns(lw.errors.PlacementWarning, match=r"\.to\('sim:0'\)") as caught:
        assert mixed_sum(lw.float32).numpy().tolist() == [2, 2]
    assert caught[0].filename == __file__


def test_an_unknown_policy():
    with pytest.raises(ValueError, match="explicit, warn"), lw.placement("loud"):
        pass


def test_a_write_stays_with_its_target():
    target = lw.zeros(2, device="cpu")
    with lw.placement("silent"):
        target[...] = lw.ones(2, device="sim")
        target += lw.ones(2, device="sim")
    assert (target.numpy().tolist(), target.device.platform) == ([2, 2], "cpu")


def test_between_two_devices_the_default_one_wins():
    first, second = (lw.ones(1, device=name) for name in ("sim:0", "sim:1"))
    with lw.placement("silent"), second.device:
        assert (first + second).device is second.device
        assert (first + first).device is first.device


def test_ops_from_many_threads_and_streams(device):
    shared = lw.asarray(np.arange(3000, dtype=np.float32))

    def work(number):
        with device.stream():
            total = shared
            for _ in range(20):
                total = total + shared * number
            return total

    with ThreadPoolExecutor(6) as threads:
        for number, total in enumerate(threads.map(work, range(12))):
            assert np.array_equal(total.numpy(), np.arange(3000) * (1 + 20 * number))
