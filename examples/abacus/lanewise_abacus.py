"""An outside plugin: a device that knows no PTX, kernels for it, a new op and an optimizer.

    pip install examples/abacus
    lanewise devices
    pytest examples/abacus

The abacus has 64 MiB, in banks that the host knows only by number, and five dtypes. It implements
the four required methods; streams, events and fills come from the synchronous defaults. With
kernels for the primitives, it gets every other op by decomposition.
"""

import itertools

import numpy as np

import lanewise as lw
from lanewise.plugin_api import DeviceDescription, GraphOptimizer, Platform, StreamExecutor

CAPACITY = 64 * 2**20


class AbacusExecutor(StreamExecutor):
    def __init__(self, ordinal):
        self._banks = {}
        self._numbers = itertools.count(1)

    def describe(self):
        return DeviceDescription(hardware="beads on rods")

    def memory_usage(self):
        return CAPACITY - sum(map(len, list(self._banks.values()))), CAPACITY

    def allocate(self, nbytes):
        if nbytes > self.memory_usage()[0]:
            return None
        number = next(self._numbers)
        self._banks[number] = bytearray(nbytes)
        return number

    def deallocate(self, buffer):
        del self._banks[buffer]

    def copy_to_device(self, target, offset, source, stream):
        self._bytes(target, offset, source.size)[:] = source

    def copy_to_host(self, target, source, offset, stream):
        target[:] = self._bytes(source, offset, target.size)

    def beads(self, tensor):
        """Give this plugin's kernels a tensor's elements in place, whatever its strides."""
        if not tensor.size:
            return np.empty(tensor.shape, tensor.dtype)
        bank, start = self._banks[tensor.memory.buffer], tensor.memory.offset + tensor.offset
        return np.ndarray(tensor.shape, tensor.dtype, bank, start, tensor.strides)

    def _bytes(self, memory, offset, nbytes):
        return np.frombuffer(self._banks[memory.buffer], np.uint8, nbytes, memory.offset + offset)


class AbacusPlatform(Platform):
    name = "abacus"
    device_type = "ABACUS"
    api_version = (1, 0)
    executor_class = AbacusExecutor
    dtypes = ("bool", "int32", "int64", "uint64", "float32")

    def device_count(self):
        return 1


def operands(ctx):
    """Return the output, then the inputs."""
    return map(ctx.device.executor.beads, (ctx.allocate_output(0), *ctx.inputs))


def elementwise(function):
    def compute(ctx):
        out, *inputs = operands(ctx)
        with np.errstate(all="ignore"):
            out[...] = function(*inputs)

    return compute


def gather(ctx):
    out, x, *indices = operands(ctx)
    out[...] = x[(slice(None),) * ctx.attr("axis") + tuple(indices)]


def scatter(ctx):
    target, rows, *indices = map(ctx.device.executor.beads, ctx.inputs)
    for row, *position in zip(rows, *indices, strict=True):
        target[tuple(position)] = row


# These formulas run on NumPy, as the beads do. Real hardware has a kernel for each name.
ELEMENTWISE = [
    *("Add", "Subtract", "Multiply", "Divide", "FloorDivide", "Remainder", "Pow", "Sqrt"),
    *("Exp", "Log", "Sin", "Cos", "Atan2", "Equal", "Less", "Where", "BitwiseAnd", "BitwiseXor"),
]


class Sum:
    """Faster than the decomposition. A class is constructed once for each set of attributes."""

    def __init__(self, construction):
        self.axes = construction.attr("axes")
        self.keepdims = construction.attr("keepdims")

    def compute(self, ctx):
        out, x = operands(ctx)
        wide = np.float64 if x.dtype.kind == "f" else np.int64
        out[...] = x.sum(self.axes, wide, keepdims=self.keepdims)


clamp = lw.define_op(
    "Clamp",
    inputs=["x: T"],
    outputs=["y: T"],
    attrs=["T: {float32}", "low: float = 0.0", "high: float = 1.0"],
    shape=lw.same_shape,
    doc="x, but no less than low and no more than high.",
)


class Clamp:
    def __init__(self, construction):
        self.bounds = construction.attr("low"), construction.attr("high")
        if self.bounds[0] > self.bounds[1]:
            raise lw.errors.InvalidArgumentError(f"Clamp: low is above high in {self.bounds}")


@clamp.kernel("ABACUS")
class ClampOnAbacus(Clamp):
    def compute(self, ctx):
        out, x = operands(ctx)
        np.clip(x, *self.bounds, out=out)


@clamp.kernel("CPU")
class ClampOnCpu(Clamp):
    def compute(self, ctx):
        np.clip(ctx.input(0).host_view(), *self.bounds, out=ctx.allocate_output(0).host_view())


class UseClamp(GraphOptimizer):
    """Swaps minimum(maximum(x, low), high) for one Clamp."""

    name = "use_clamp"
    device_type = "ABACUS"
    api_version = (1, 0)

    def optimize(self, graph, context):
        def swap(node):
            inner = node.op_name == "Minimum" and context.producer(node.inputs[0], "Maximum")
            if not inner or node.device.type != self.device_type:
                return None
            x = inner.inputs[0]
            low, high = context.number(inner.inputs[1]), context.number(node.inputs[1])
            if low is None or high is None or not low <= high:
                return None
            if x.dtype != np.float32 or x.shape != node.outputs[0].shape:
                return None
            return context.node(clamp, [x], low=float(low), high=float(high)).outputs

        return context.rewrite(swap)


def register(registry):
    registry.add_platform(AbacusPlatform())
    for name in ELEMENTWISE:
        registry.add_kernel(name, "ABACUS", elementwise(lw.get_op(name).definition.formula.numpy))
    registry.add_kernel("Cast", "ABACUS", elementwise(lambda x: x))
    registry.add_kernel("Gather", "ABACUS", gather)
    registry.add_kernel("Scatter", "ABACUS", scatter)
    registry.add_kernel("Sum", "ABACUS", Sum)
    registry.add_optimizer(UseClamp())
