import numpy as np

import lanewise as lw
from lanewise.testing import assert_close

NO_FUSION = {"fusion": False}


def normal(*shape, dtype=np.float32, seed=0):
    return lw.asarray(np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype))


def working_ops(graph):
    return [node.op_name for node in graph.nodes if not node.is_free]


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_as_eager(fn, *inputs, traced=None, calls=2, **tolerances):
    """Compare results and writes, each time on copies. A GPU replays from the second call."""
    traced = traced or lw.function(fn, strict=True)
    eager_inputs = [x.copy() for x in inputs]
    expected = [*as_list(fn(*eager_inputs)), *eager_inputs]
    for _ in range(calls):
        copies = [x.copy() for x in inputs]
        for got, wanted in zip([*as_list(traced(*copies)), *copies], expected, strict=True):
            assert (got.dtype, got.shape, got.device) == (wanted.dtype, wanted.shape, wanted.device)
            assert_close(got, wanted, **tolerances)
    return traced
