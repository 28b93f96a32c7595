"""Eight threads share four streams, a queue and 2 MiB, while allocations and kernels fail."""

import faulthandler
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import cuda

import lanewise as lw
from lanewise import errors

THREADS, ROUNDS, SIZE = 8, 60, 16 * 1024

faulthandler.dump_traceback_later(200, exit=True)
lw.configure("sim", memory_limit="2MiB")
sim = lw.device("sim")
streams = [sim.default_stream, *(sim.stream() for _ in range(3))]
chance = random.Random(0)
refusing = lw.define_op(
    "Refusing", inputs=["x: T"], outputs=["y: T"], attrs=["T: type"], shape=lw.same_shape
)


@refusing.kernel("GPU")
def _(ctx):
    ctx.allocate_output(0, ctx.input(0).shape)
    raise ArithmeticError("injected")


@lw.kernel
def add_one(x, shift):
    x[cuda.grid(1) + shift] += 1


def sometimes_refused(allocate):
    return lambda *arguments: None if chance.random() < 0.02 else allocate(*arguments)


def one_round(draw, shared, queue, fused):
    """Check a chain of work on one stream, and then another thread's result on a second."""
    numbers = draw.integers(100, size=SIZE, dtype=np.int32)
    failure = draw.choice(["none", "overrun", "refusal"], p=[0.8, 0.1, 0.1])
    with draw.choice(streams):
        x = lw.asarray(numbers, device=sim) + shared
        add_one[SIZE // 256, 256](x, int(failure == "overrun"))
        y = fused(refusing(x) if failure == "refusal" else x, shared)
        queue.enqueue((y, lw.asarray((numbers + 4) * 2 + 3), lw.asarray(failure == "overrun")))
    with draw.choice(streams):
        found, expected, is_spoiled = queue.dequeue(timeout=100)
        try:
            lw.testing.assert_close(found[::-1] - 1, expected.numpy()[::-1] - 1)
        except errors.KernelFault as fault:
            if fault.kind == "memory" and is_spoiled:
                raise
            raise AssertionError("a fault that nothing injected") from fault
        assert not is_spoiled


def work(seed, shared, queue, fused):
    draw, outcomes = np.random.default_rng(seed), Counter()
    with lw.sim.checks("stream"):
        for _ in range(ROUNDS):
            try:
                one_round(draw, shared, queue, fused)
                outcomes["right"] += 1
            except (errors.OutOfMemoryError, errors.KernelFault, ArithmeticError) as error:
                outcomes[type(error).__name__] += 1
    return outcomes


def main():
    shared, queue = lw.full(SIZE, 3, dtype="int32", device=sim), lw.FIFOQueue(THREADS)
    fused = lw.function(lambda x, y: x * 2 + y)
    sim.pool.allocate = sometimes_refused(sim.pool.allocate)
    sim.executor.allocate = sometimes_refused(sim.executor.allocate)
    with ThreadPoolExecutor(THREADS) as pool:
        return sum(
            pool.map(lambda seed: work(seed, shared, queue, fused), range(THREADS)), Counter()
        )


print(outcomes := main())
for stream in streams:
    try:
        stream.synchronize()
    except errors.KernelFault as fault:
        if fault.kind != "memory":
            raise
gc.collect()
print(stats := sim.allocator_stats())
assert outcomes.keys() == {"right", "OutOfMemoryError", "KernelFault", "ArithmeticError"}
assert outcomes["right"] > THREADS * ROUNDS / 4
assert stats.bytes_in_use == 0
assert stats.peak_bytes_in_use > stats.bytes_limit / 2
