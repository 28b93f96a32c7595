import importlib.util
import sys

import numpy as np
import pytest

import lanewise as lw
from lanewise.plugin_api import dtypes
from lanewise.plugin_api.errors import TracingError
from lanewise.testing import assert_close, check_gradients
from tests.graph import test_control as control
from tests.graph.helpers import assert_as_eager, normal
from tests.graph.random_graphs import random_graph
from tests.kernels import test_formulas as formulas

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")


@pytest.fixture(autouse=True)
def mlir():
    lw.set_tracing_implementation("mlir")
    yield
    lw.set_tracing_implementation("graph")


def test_the_text_needs_no_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    f, x = lw.function(lambda x: lw.exp(x) * 2), normal(3)
    assert f.graph(x).text.splitlines() == [
        "module {",
        "  func.func public @main(%v0: tensor<3xf32>) -> (tensor<3xf32>) {",
        "    %v1 = stablehlo.exponential %v0 : (tensor<3xf32>) -> tensor<3xf32>",
        "    %v2 = stablehlo.constant dense<2.0e+00> : tensor<f32>",
        "    %v3 = stablehlo.broadcast_in_dim %v2, dims = [] : (tensor<f32>) -> tensor<3xf32>",
        "    %v4 = stablehlo.multiply %v1, %v3 : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>",
        "    func.return %v4 : tensor<3xf32>",
        "  }",
        "}",
    ]
    with pytest.raises(lw.errors.UnavailableError, match="'mlir' extra"):
        f(x)


def test_an_unknown_engine_lists_the_choices():
    with pytest.raises(ValueError, match="'xla'; choose one of graph, mlir"):
        lw.set_tracing_implementation("xla")


def test_the_choice_holds_for_later_functions_and_engines_do_not_mix():
    earlier, x = lw.function(lw.exp), normal(2)
    lw.set_tracing_implementation("graph")
    assert "stablehlo" in str(earlier.graph(x))
    with pytest.raises(TracingError, match="different tracing engines"):
        lw.function(lambda x: earlier(x))(x)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("Draw", lambda x: x + lw.random.normal((2,))),
        ("Assign", lambda x: x.__iadd__(1)),
        ("Pow", lambda x: x.astype(int) ** 64),
    ],
)
def test_what_has_no_counterpart_is_named(name, fn):
    with pytest.raises(TracingError, match=rf"test_mlir\.py:\d+.*{name} has no counterpart"):
        lw.function(fn)(normal(2))


def test_a_gpus_tensors_give_text_and_do_not_move(sim):
    f = lw.function(lw.exp)
    assert "exponential" in f.graph(normal(2)).text
    with pytest.raises(NotImplementedError, match="on cpu only"):
        f(normal(2))


@needs_jax
@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(seed):
    fn, inputs = random_graph(seed, writes=False)
    assert_as_eager(fn, *inputs, calls=1, rtol=1e-9, atol=1e-9)


@needs_jax
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_elementwise_op(dtype):
    ops = [op for op in formulas.ops_of(dtype) if op.name != "Pow" or dtype.kind not in "iu"]
    inputs = [formulas.operands(op, dtype, with_specials=dtype.kind in "biu") for op in ops]

    def fn(inputs):
        return [op(*map(lw.asarray, xs)) for op, xs in zip(ops, inputs, strict=True)]

    tolerance = 0 if dtype.kind in "biu" else 200 * float(lw.finfo(dtype).eps)
    for op, got, wanted in zip(ops, lw.function(fn)(inputs), fn(inputs), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(
            got.numpy() * 1.0, wanted.numpy() * 1.0, tolerance, tolerance, err_msg=op.name
        )


@needs_jax
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (lw.nn.softmax(x, 0), lw.nn.layer_norm(x), lw.nn.causal_attention(x, x, x)),
        lambda x: (
            x[None] @ lw.stack([x.T, -x.T]),
            x.astype(lw.bfloat16) @ x[0].astype(lw.bfloat16),
        ),
        lambda x: (
            lw.argmax(x, axis=1),
            lw.any(x > 1),
            lw.max(x.astype(lw.int8)),
            lw.prod(x, axis=0),
        ),
        lambda x: (lw.cumulative_sum(x, axis=1), lw.roll(x, 1), lw.tril(x), lw.arange(9) ** 3),
        lambda x: (
            x.view(lw.uint8),
            x.view(lw.int64),
            x[:0],
            lw.sum(x[:0], axis=0),
            x[::-1, None, 2],
        ),
        lambda x: [
            x[0, 0] * np.array(a) for a in (np.arange(40.0), [np.nan, -np.inf], [[True]], [1j])
        ],
        lambda x: [],
    ],
)
def test_other_ops(fn):
    assert_as_eager(fn, normal(3, 4), calls=1)


@needs_jax
def test_branches_and_loops():
    assert lw.function(control.collatz)(lw.asarray(27)).item() == 111
    assert "stablehlo.while" in lw.function(control.collatz).graph(lw.asarray(1)).text
    for fn, start in ((control.signed_root, 1), (control.signed_root, -1), (control.grown, 1)):
        assert_as_eager(fn, lw.asarray([0.5, 2]) * start, lw.asarray(1.7), calls=1)


@needs_jax
def test_gradients_inside_and_outside():
    def loss(x):
        return lw.sum(lw.nn.log_softmax(x[1:] @ x.T, 1) ** 2)

    x = normal(3, 4, dtype=np.float64)
    assert_close(lw.function(lw.grad(loss))(x), lw.grad(loss)(x))
    check_gradients(lw.function(loss), x, order=1)
