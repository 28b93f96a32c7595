from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw
from lanewise import errors
from lanewise.plugin_api import CustomDevice
from tests.processes import output_of

TASK = "/job:localhost/replica:0/task:0"


class Logger(CustomDevice):
    """A payload is a tensor on `cpu`."""

    def __init__(self):
        self.log, self.closings = [], 0

    def copy_on(self, tensor):
        self.log.append("on")
        return lw.asarray(tensor, device="cpu", copy=True)

    def copy_off(self, payload, device):
        self.log.append("off")
        return lw.asarray(payload, device=device, copy=True)

    def execute(self, op, inputs, attrs):
        self.log.append(op.name)
        return lw.apply(op, inputs, attrs)

    def close(self):
        self.closings += 1


@pytest.fixture
def logged(registrations):
    return lw.register_custom_device(f"{TASK}/device:LOG:0", Logger())


def test_ops_reach_the_callbacks(logged):
    x = lw.asarray([1.0, 2.0]).to(logged)
    y = x * x + x
    assert y.device is logged is lw.device("log:0") is lw.device(f"{TASK}/device:LOG:0")
    assert y.tolist() == [2, 6]
    assert logged.callbacks.log == ["on", "Multiply", "Add", "off"]


def test_is_custom_device(logged):
    assert all(map(lw.is_custom_device, [logged, logged.name, "log:0"]))
    assert not any(map(lw.is_custom_device, [lw.device("cpu"), "cpu", "log:1", "no name"]))


@pytest.mark.parametrize("name", ["LOG:1", "/device:LOG:1", f"{TASK}/device:LOG", "", None])
def test_a_partial_name_is_refused(name):
    with pytest.raises(errors.InvalidArgumentError, match="full name"):
        lw.register_custom_device(name, Logger())


@pytest.mark.parametrize("name", ["LOG:0", "log:0", "CPU:0", "SIM:1", "GPU:0"])
def test_a_taken_name_is_refused(logged, name):
    with pytest.raises(errors.AlreadyExistsError, match="taken"):
        lw.register_custom_device(f"{TASK}/device:{name}", Logger())
    assert lw.device("log:0") is logged


def test_missing_callbacks_are_named():
    class Half(CustomDevice):
        copy_on = Logger.copy_on

    with pytest.raises(errors.PluginError, match="Half lacks copy_off, execute"):
        lw.register_custom_device("HALF", Half(), numbered=True)


def test_a_plain_input_is_copied_on(logged):
    x = lw.ones(2, device=logged)
    assert (lw.asarray([1.0, 2.0]) + x).device is logged
    assert logged.callbacks.log == ["Create", "on", "Add"]
    with lw.placement("explicit"), pytest.raises(errors.PlacementError, match="Add: input 0"):
        lw.asarray([1.0, 2.0]) + x


def test_two_custom_devices_are_both_named(logged):
    other = lw.register_custom_device("LOG", Logger(), numbered=True)
    with pytest.raises(errors.InvalidArgumentError, match=r"device:LOG:0 and .*device:LOG:1"):
        lw.ones(2, device=logged) + lw.ones(2, device=other)


def test_the_default_device_makes_tensors_and_pins_only_by_choice(logged):
    plain = lw.ones(2)
    with logged:
        assert lw.arange(3).device is lw.zeros(3).device is logged
        assert (plain + plain).device is plain.device
        logged.callbacks.pins = lambda op: op.name == "Add"
        assert (plain + plain).device is logged
        assert (plain * plain).device is plain.device


def test_a_write_to_a_plain_tensor_copies_off(logged):
    plain, x = lw.zeros(2), lw.ones(2, device=logged)
    plain[...] = x
    assert plain.tolist() == [1, 1]

    def refuse(payload, device):
        raise errors.PlacementError("it stays here")

    logged.callbacks.copy_off = refuse
    with pytest.raises(errors.PlacementError, match="stays here"):
        plain[...] = x + x
    assert plain.tolist() == [1, 1]


def test_views_share_the_payload(logged):
    x = lw.asarray(np.arange(6).reshape(2, 3), device=logged)
    x.T[1] = -1
    x[1:, ::-2] *= 10
    assert x.tolist() == [[0, -1, 2], [30, -1, 50]]


def test_a_handle_gives_its_payload_for_a_pointer(logged):
    x = lw.ones(2, device=logged)
    assert x.device_pointer() is logged.payload(x)
    with pytest.raises(errors.InvalidArgumentError, match="no memory in this process"):
        x.device_memory_size()
    with pytest.raises(errors.UnimplementedError, match="no streams"):
        logged.stream()


def test_pack_is_optional(logged):
    with pytest.raises(errors.UnimplementedError, match="Logger cannot pack"):
        logged.pack([lw.ones(2)])
    logged.callbacks.pack = lw.concat
    assert logged.pack([lw.ones(2), lw.zeros(1)]).tolist() == [1, 1, 0]


def test_a_payload_may_be_any_object_with_a_dtype_and_a_shape(registrations):
    class Word(NamedTuple):
        text: str
        dtype: np.dtype = lw.float32
        shape: tuple = ()

    class Spelling(CustomDevice):
        def copy_on(self, tensor):
            return Word(str(tensor.tolist()))

        def copy_off(self, payload, device):
            return "not a tensor"

        def execute(self, op, inputs, attrs):
            return [Word(f"{op.name}({', '.join(x.text for x in inputs)})")]

    x = (
        lw.asarray(2.0)
        .astype("float32")
        .to(lw.register_custom_device("WORD", Spelling(), numbered=True))
    )
    assert lw.exp(x + x).device_pointer().text == "Exp(Add(2.0, 2.0))"
    with pytest.raises(errors.PluginError, match="a copy off must be float32"):
        x.numpy()


def test_gradients_and_traced_functions_reach_it_op_by_op(logged):
    f = lw.function(lambda x: lw.sum(lw.sin(x) * x))
    x = lw.asarray([1.0, 2.0], device=logged)
    points = np.array([1.0, 2.0])
    lw.testing.assert_close(lw.grad(f)(x), np.sin(points) + points * np.cos(points))
    assert {"Sin", "Cos"} <= set(logged.callbacks.log)


def test_closing_happens_once_and_frees_the_name(logged):
    x = lw.ones(2, device=logged)
    logged.close()
    logged.close()
    assert logged.callbacks.closings == 1
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        x + x
    assert lw.register_custom_device(logged.name, Logger()) is lw.device("log:0")


def test_a_plugin_registers_one_and_exit_closes_it(tmp_path):
    (tmp_path / "echo.py").write_text(
        f"""
import lanewise as lw

class Echo(lw.plugin_api.CustomDevice):
    def copy_on(self, tensor): return tensor.copy()
    def copy_off(self, payload, device): return payload.copy()
    def execute(self, op, inputs, attrs): return lw.apply(op, inputs, attrs)
    def close(self): print("closed")

def register(registry):
    registry.add_custom_device("{TASK}/device:ECHO:0", Echo())
"""
    )
    (info := tmp_path / "echo-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echo\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lanewise.plugins]\necho = echo:register\n")
    code = "print((lw.ones(2, device='echo') * 3).tolist())"
    assert output_of(code, path=tmp_path).splitlines() == ["[3.0, 3.0]", "closed"]
