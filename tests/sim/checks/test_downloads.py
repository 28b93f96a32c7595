"""A download of unwritten bytes is no fault. The host's use of them is."""

import json
import pickle

import numpy as np
import pytest

import lanewise as lw
from tests.sim.execution.kernels import line_of

pytestmark = pytest.mark.usefixtures("all_checks")


def half_written(dtype=np.int32):
    x = lw.empty((2, 4), dtype=dtype, device="sim")
    x[0] = lw.asarray(np.arange(1, 5, dtype=dtype), device="sim")
    return x


def changed(host, value):
    host = host.copy()
    host[1] = value
    return host


FINE = {
    "a slice": lambda host: host[0].sum(),
    "elements": lambda host: sum(host[0, k] for k in range(4)),
    "a mask": lambda host: host[np.arange(8).reshape(2, 4) < 4].sum(),
    "arithmetic that is dropped": lambda host: (host * 2 - host).ravel()[:4].sum(),
    "a sum along an axis": lambda host: host.sum(axis=1)[0],
    "a running sum": lambda host: host.cumsum()[3],
    "a choice": lambda host: np.where([[True], [False]], host, 0).sum(),
    "a product with zero": lambda host: (host * np.array([[1], [0]])).sum(),
    "a test that is masked": lambda host: 10 * ((host > 0) | np.array([[False], [True]])).all(),
    "a list": lambda host: sum(host.tolist()[0]),
    "a loop that ends in time": lambda host: sum(
        x for x, _ in zip(host.ravel(), "abcd", strict=False)
    ),
    "a list that is saved": lambda host: sum(pickle.loads(pickle.dumps(host.tolist()))[0]),
    "a list as text": lambda host: (
        10 * (json.dumps(host.tolist()) == str(np.asarray(host).tolist()))
    ),
    "a pickle": lambda host: pickle.loads(pickle.dumps(host))[0].sum(),
    "text": lambda host: 10 * (repr(host).startswith("array([[ 1,") and "4" in str(host)),
    "an overwritten copy": lambda host: changed(host, -1).sum() + 4,
    "a flat copy": lambda host: host.T.flatten()[::2].sum(),
    "a flat copy in memory's order": lambda host: host.T.flatten("K")[:4].sum(),
    "a join": lambda host: np.hstack([host, [[0], [0]]])[0].sum(),
    "a roll": lambda host: np.roll(host, 1, axis=0)[1].sum(),
    "sorted rows": lambda host: np.sort(host)[0].sum(),
    "the order of rows": lambda host: host.argsort()[0].sum() + 4,
    "a search along rows": lambda host: host.argmax(axis=1)[0] + 7,
    "a median of rows": lambda host: 4 * np.median(host, axis=1)[0],
    "a product of matrices": lambda host: (host @ np.ones(4))[0],
    "bytes": lambda host: host.view(np.uint8)[0].sum(),
}
FAULTY = {
    "an element": lambda host: host[1, 2],
    "an item": lambda host: host.item(5),
    "a sum": lambda host: host.sum(),
    "a loop": lambda host: sum(host.ravel()),
    "a loop over floats": lambda host: [x for x in host.astype(np.float32)[1] if np.isfinite(x)],
    "a list": lambda host: max(host.tolist()[1]),
    "a list's comparison": lambda host: host.tolist() == [[1, 2, 3, 4], [0, 0, 0, 0]],
    "a flat copy": lambda host: host.T.flatten().max(),
    "a join": lambda host: np.concatenate([host, host[:1]]).max(),
    "a choice": lambda host: np.where(host > 9, 1, 0).sum(),
    "sorted columns": lambda host: np.sort(host, axis=0)[0, 0],
    "a search": lambda host: host.argmax(),
    "a median": lambda host: np.median(host),
    "a selection": lambda host: host[host > 9],
    "positions": lambda host: np.flatnonzero(host > 9),
    "a histogram": lambda host: np.histogram(host),
    "a product of matrices": lambda host: (np.ones(2) @ host)[0],
    "a mean": lambda host: np.mean(host),
    "a column": lambda host: host.T[2].max(),
    "a gather": lambda host: host[[0, 1], [3, 0]].sum(),
    "a conversion": lambda host: host.astype(float).copy().min(),
    "a test": lambda host: bool(host[1, :1] > 0),
    "a comparison": lambda host: np.array_equal(host, np.zeros((2, 4))),
    "an assertion": lambda host: np.testing.assert_allclose(host, 0),
}


@pytest.mark.parametrize("use", FINE)
def test_what_is_no_use(use):
    assert FINE[use](half_written().numpy()) == 10


@pytest.mark.parametrize("use", FAULTY)
def test_a_use_names_its_line_and_the_download(use):
    host = half_written().numpy()
    with pytest.raises(lw.errors.KernelFault, match="uses a value that nothing wrote") as caught:
        FAULTY[use](host)
    assert (caught.value.kind, use in line_of(caught.value)) == ("init", True)
    assert "host = half_written().numpy()" in str(caught.value)


def test_one_number():
    x = half_written(np.float32)
    assert float(x[0, 3]) == 4
    with pytest.raises(lw.errors.KernelFault, match="nothing wrote"):
        float(x[1, 3])


def test_unwritten_elements_pass_for_no_good_value():
    assert np.isnan(np.asarray(half_written(np.float32).numpy())[1]).all()
    assert type(half_written()[0].numpy()) is np.ndarray
    with lw.sim.checks("no-init"):
        assert type(half_written().numpy()) is np.ndarray


def test_padding_is_no_part_of_a_record():
    x = lw.empty(16, dtype=np.uint8, device="sim")
    x[:5] = x[8:9] = 1
    records = x.numpy().view(np.dtype([("count", np.int32), ("tag", np.int8)], align=True))
    assert records[:1]["count"].sum() == 0x01010101
    assert type(records[:1]) is np.ndarray
    with pytest.raises(lw.errors.KernelFault, match="nothing wrote"):
        records["tag"].sum()
