import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import TensorSpec, shapes


def spec(shape, dtype=lw.float32):
    return TensorSpec(dtype, shape)


@pytest.mark.parametrize(
    ("declared", "given", "read"),
    [
        ("a: int", np.int8(3), 3),
        ("a: float", 2, 2.0),
        ("a: bool", np.True_, True),
        ("a: string", "'; é", "'; é"),
        ("a: type", "f4", lw.float32),
        ("a: shape", [2, None], (2, None)),
        ("a: list(int) >= 2", [1, 2], (1, 2)),
        ("a: list(type)", [float, "bfloat16"], (lw.float64, lw.bfloat16)),
        ("a: {'up', 'down'}", "up", "up"),
    ],
)
def test_attribute_values(define, declared, given, read):
    op = define(attrs=["T: type", declared])
    value = op.definition.bind([lw.float32], {"a": given})["a"]
    assert (value, type(value)) == (read, type(read))


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ("a: int", {"a": 1.5}, "'a' must be of kind int; got 1.5"),
        ("a: int", {"a": True}, "'a' must be of kind int"),
        ("a: int >= 2", {"a": 1}, "'a' must be at least 2"),
        ("a: list(string)", {"a": "abc"}, "list(string)"),
        ("a: {'up', 'down'}", {"a": "left"}, "one of up, down"),
        ("a: int", {}, "'a' (int) is required"),
        ("a: int = 1", {"b": 1}, "no attribute 'b'; the attributes are: T, a"),
        ("a: int = 1", {"T": "int8"}, "input 'x' is float64 but must be int8"),
    ],
)
def test_wrong_attribute_values(define, declared, given, message):
    op = define(attrs=["T: type", declared])
    with pytest.raises(lw.errors.Error, match=f"{op.name}: .*{re.escape(message)}"):
        op(lw.zeros(1), **given)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"inputs": ["X: T"]}, "lower-case"),
        ({"inputs": ["x: U"]}, "'U: type'"),
        ({"inputs": ["x: N * T"]}, "'N: int'"),
        ({"inputs": "x: T"}, "lists of strings"),
        ({"outputs": ["x: T"]}, "'x' twice"),
        ({"attrs": ["T: type", "1a: int"]}, "cannot read"),
        ({"attrs": ["T: type", "a: whole"]}, "'whole' is not one of"),
        ({"attrs": ["T: type", "a: int = print(1)"]}, "cannot read"),
        ({"attrs": ["T: type", "a: int >= 3 = 2"]}, "at least 3"),
        ({"attrs": ["T: {float32, float7}"]}, "float7"),
    ],
)
def test_wrong_declarations(define, parts, message):
    with pytest.raises(lw.errors.Error, match=re.escape(message)):
        define(**parts)


def test_a_name_is_taken_until_replaced(define):
    first = define()
    with pytest.raises(lw.errors.AlreadyExistsError, match="replace=True"):
        lw.define_op(first.name)
    assert lw.define_op(first.name, replace=True) is lw.get_op(first.name) is not first


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "shape"),
    [
        ("Add", [(None, 1, 3), (5, None)], {}, (None, 5, 3)),
        ("Add", [None, (5,)], {}, None),
        ("MatMul", [(None, 2, None), (7, 4)], {}, (None, 2, 4)),
        ("MatMul", [None, (7, 4)], {}, None),
        ("Max", [(None, 3, None)], {"axes": [0], "keepdims": True}, (1, 3, None)),
        ("Sum", [(None, 3)], {"axes": [1], "R": "float32"}, (None,)),
        ("Softmax", [None], {"axis": 4}, None),
    ],
)
def test_inference_with_unknowns(op, inputs, attrs, shape):
    assert lw.get_op(op).infer(*map(spec, inputs), **attrs) == [spec(shape)]


def test_list_arguments(define):
    op = define(
        inputs=["xs: N * T", "others: Types"],
        outputs=["ys: N * T", "count: int64"],
        attrs=["N: int", "T: type", "Types: list(type)"],
        shape=lambda xs, others: [*xs, ()],
    )

    @op.kernel("CPU")
    def _(ctx):
        for index in range(ctx.num_outputs - 1):
            ctx.set_output(index, ctx.input(index))
        ctx.set_output(ctx.num_outputs - 1, np.int64(len(ctx.inputs)))

    *ys, count = op([lw.zeros(1), lw.zeros(2)], [lw.zeros(1, dtype=lw.int8)])
    assert ([y.shape for y in ys], count.item()) == ([(1,), (2,)], 3)
    with pytest.raises(ValueError, match="at least 1"):
        op([], [lw.zeros(1)])
    with pytest.raises(TypeError, match="a list of tensors"):
        op(lw.zeros(1), [lw.zeros(1)])


def test_shape_helpers():
    assert shapes.with_rank(None, 2) == (None, None)
    assert shapes.with_rank_at_least(None, 2) is shapes.with_rank_at_most(None, 2) is None
    assert shapes.subshape((1, 2, 3), -2, 99) == (2, 3)
    assert shapes.concatenate((1,), (None,)) == (1, None)
    assert shapes.merge((1, None), (None, 2)) == (1, 2)
    for check, rank in (
        (shapes.with_rank, 3),
        (shapes.with_rank_at_least, 3),
        (shapes.with_rank_at_most, 1),
    ):
        with pytest.raises(ValueError, match=f"must have rank {rank}"):
            check((4, 5), rank)


def test_a_deprecated_op_still_runs(define):
    op = define(deprecated="use Copy")
    op.kernel("CPU")(lambda ctx: ctx.set_output(0, ctx.input(0)))
    with pytest.warns(DeprecationWarning, match="use Copy"):
        assert op(lw.ones(1)).item() == 1
