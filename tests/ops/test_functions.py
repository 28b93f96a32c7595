import inspect
import itertools

import numpy as np
import pytest

import lanewise as lw

NUMPY_DTYPES = [dtype for dtype in lw.dtypes.ALL if dtype != lw.bfloat16]


def test_promotion_is_numpys():
    others = [*(np.ones(2, dtype) for dtype in NUMPY_DTYPES), True, 2, 0.5, 1j, np.float32(2)]
    for dtype, other in itertools.product(NUMPY_DTYPES, others):
        array = np.ones(2, dtype)
        operand = lw.asarray(other) if isinstance(other, np.ndarray) else other
        for result in (lw.asarray(array) + operand, other + lw.asarray(array)):
            np.testing.assert_array_equal(result.numpy(), array + other, strict=True)


@pytest.mark.parametrize(
    ("other", "dtype"),
    [(0.5, "bfloat16"), (np.int8(1), "bfloat16"), (np.float16(1), "float32"), (1j, "complex64")],
)
def test_bfloat16_promotes_like_float16(other, dtype):
    assert (lw.ones(1, dtype=lw.bfloat16) * other).dtype.name == dtype


def test_scalars_and_arrays_go_to_the_tensors_device(gpu):
    with lw.placement("explicit"):
        result = np.ones(2, np.float32) + 0.1 * lw.ones(2, dtype=lw.float32)
    assert result.device is gpu
    np.testing.assert_array_equal(result.numpy(), np.full(2, 1.1, np.float32), strict=True)


def test_result_dtypes():
    small = lw.full(300, 100, dtype=lw.int8)
    assert (lw.sum(small).dtype, lw.sum(small).item()) == (lw.int64, 30_000)
    assert lw.sum(lw.ones(2, dtype=lw.uint8)).dtype == lw.uint64
    assert lw.sum(lw.full(4, 1.75), dtype=lw.int32).item() == 4
    assert lw.exp(lw.ones(1, dtype=lw.int32)).item() == pytest.approx(np.e, rel=1e-15)


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,))])
def test_vectors_in_matmul(shapes):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    lw.testing.assert_close(lw.asarray(a) @ b, a @ b)


def test_asarray_shares_only_what_it_may():
    array = np.arange(6.0)
    assert np.shares_memory(lw.asarray(array).numpy(), array)
    assert not np.shares_memory(lw.asarray(array, copy=True).numpy(), array)
    assert np.shares_memory(lw.asarray(array[::-2], copy=False).numpy(), array)
    frozen = np.broadcast_to(array, (6,))
    lw.asarray(frozen)[0] = 9
    assert array[0] == 0
    assert lw.asarray(np.broadcast_arrays(array, array[:, None])[0]).is_contiguous
    for needs_copy in ([1.0], frozen, array.astype(">f8")):
        with pytest.raises(ValueError, match="copy=False"):
            lw.asarray(needs_copy, copy=False)


def test_arrays_of_any_order_arrive_whole(device):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    for form in (np.asfortranarray(array), array.astype(">i4"), array[::-1].copy()[::-1]):
        result = lw.asarray(form).numpy()
        np.testing.assert_array_equal(result, array, strict=True)
        assert not result.flags.writeable


def test_an_array_outlives_its_pooled_tensor():
    array = lw.ones(100_000).numpy()
    lw.zeros(100_000)
    assert array.all()


def test_python_protocols(sim):
    x = lw.asarray([[1.5], [0]], device="cpu")
    assert (float(x[0]), int(x[0]), bool(x[1]), len(x)) == (1.5, 1, False, 2)
    assert [row.item() for row in x.to(sim).to("sim:1")] == [1.5, 0]
    assert np.asarray(x).tolist() == [[1.5], [0]]
    assert repr(x[0]) == "Tensor([1.5], shape=(1,), dtype=float64, device='cpu:0')"
    assert (f"{x[0, 0]:.2f}", 1.5 in x, 2 in x, [7, 8][lw.asarray(1)]) == ("1.50", True, False, 8)


@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3), (2000,), (7, 8, 30)])
def test_repr_shows_what_numpy_would(device, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    values = np.array2string(array, separator=", ", prefix="Tensor(")
    assert repr(lw.asarray(array)).startswith(f"Tensor({values},")
    assert repr(lw.asarray(array)).endswith(f" shape={shape}, dtype=int32, device='{device}')")


def test_every_function_has_a_typed_signature_and_a_docstring():
    members = [
        getattr(module, name) for module in (lw, lw.nn, lw.random) for name in module.__all__
    ]
    for function in filter(inspect.isroutine, members):
        signature = inspect.signature(function)
        annotations = [p.annotation for p in signature.parameters.values()]
        assert signature.empty not in [*annotations, signature.return_annotation], function
        assert function.__doc__, function


def test_integers_that_no_one_dtype_holds_compare_exactly():
    signed, unsigned = np.int64([-1, 2**62 + 1, 5]), np.uint64([2**64 - 1, 2**62, 5])
    pairs = [(signed, unsigned), (unsigned, signed), (unsigned, -1), (2**70, signed)]
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        for pair in pairs:
            operands = [x if isinstance(x, int) else lw.asarray(x) for x in pair]
            assert getattr(lw, name)(*operands).tolist() == getattr(np, name)(*pair).tolist()


def test_bounds_past_the_dtype_do_not_wrap():
    x = lw.asarray([0, 100, 255], dtype=lw.uint8)
    for low, high in ((-5, 300), (lw.asarray([-5]), np.array(300))):
        assert lw.clip(x, low, high).tolist() == [0, 100, 255]


def test_views_of_other_dtypes_share_memory():
    z = lw.asarray([[1 + 2j, 3 + 4j]])
    z.imag[...] = 0
    z.view("float64")[0, 0] = 7
    assert z.tolist() == [[7, 3]]
    assert lw.ones(1, dtype="float32").view("uint8").tolist() == [0, 0, 0x80, 0x3F]


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: x + lw.zeros(4, dtype=lw.int8), ValueError, r"\(2, 3\) and \(4,\) do not"),
        (lambda x: x + 300, ValueError, "300"),
        (lambda x: lw.add(x, "1"), TypeError, "got str"),
        (lambda x: lw.exp(x.numpy()), TypeError, "lw.asarray"),
        (lambda x: x.__iadd__(0.5), TypeError, "cannot be written into"),
        (lambda x: x[0].__iadd__(x), ValueError, "cannot write shape"),
        (lambda x: x @ x, ValueError, "3 columns meet 2 rows"),
        (lambda x: lw.sum(x, axis=2), IndexError, "axis 2"),
        (lambda x: lw.sum(x, axis=(1, -1)), ValueError, "twice"),
        (lambda x: lw.max(x[:0], axis=0), ValueError, "empty"),
        (lambda x: lw.min(x + 1j), TypeError, "complex"),
        (lambda x: (x + 1j).astype(float), TypeError, "imaginary"),
        (lambda x: x == [0], TypeError, "got list"),
        (lambda x: -(x > 0), TypeError, "negative takes numbers; got bool"),
        (lambda x: x & 0.5, TypeError, "bitwise_and takes integers or bool; got float64"),
        (lambda x: x**-1, ValueError, "no integer"),
        (lambda x: x.T.view("int16"), ValueError, "last axis must be contiguous"),
        (lambda x: lw.reshape(x.T, -1, copy=False), ValueError, "copy=False"),
        (lambda x: lw.concat([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\) must be equal but"),
        (lambda x: lw.clip(x, np.nan), ValueError, "NaN"),
        (lambda x: lw.stack([]), ValueError, "at least one"),
        (lambda x: lw.squeeze(x, 0), ValueError, "not of length 1"),
        (lambda x: lw.cumulative_sum(x), ValueError, "choose one with axis="),
        (lambda x: lw.argmax(x[:0]), ValueError, "empty"),
        (lambda x: lw.repeat(x, x[0] - 1, axis=1), ValueError, "cannot be negative"),
        (lambda x: lw.take(x, [6]), IndexError, "index 6 is outside"),
        (lambda x: lw.tensordot(x, x, axes=1), ValueError, "do not match"),
        (lambda x: lw.arange(0, 1, 0), ValueError, "never reach"),
        (lambda x: lw.arange(300, dtype=lw.int8), ValueError, "299"),
        (lambda x: lw.arange(2**70), ValueError, "cannot make"),
        (lambda x: lw.tile(x, (2**62, 2**62)), ValueError, "too large"),
        (lambda x: lw.isdtype(x.dtype, "float"), ValueError, "not a kind"),
        (lambda x: bool(x), ValueError, "not one number"),
        (lambda x: lw.asarray(["a"]), TypeError, "not a tensor dtype"),
        (lambda x: lw.asarray([[1], [1, 2]]), ValueError, "cannot make a tensor"),
        (lambda x: lw.zeros((2, -1)), ValueError, "negative"),
    ],
)
def test_mistakes(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        mistake(lw.zeros((2, 3), dtype=lw.int8))
    assert isinstance(caught.value, lw.errors.Error)
