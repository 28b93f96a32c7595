import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import lanewise as lw
from lanewise import errors


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def is_blocked(future):
    try:
        future.exception(timeout=0.05)
    except TimeoutError:
        return True
    return False


def test_elements_come_out_in_order_and_in_their_structure(device):
    queue = lw.FIFOQueue(capacity=2)
    queue.enqueue(lw.arange(2))
    queue.enqueue({"x": np.ones(1), "y": (3, lw.zeros(1, device="cpu"))})
    assert queue.size == 2
    first, second = queue.dequeue(), queue.dequeue()
    assert (first.tolist(), first.device) == ([0, 1], device)
    assert (second["x"].device, second["y"][0].tolist()) == (device, 3)
    assert second["y"][1].device is lw.device("cpu")


def test_the_caller_keeps_what_it_enqueued(device):
    queue, tensor, array = lw.FIFOQueue(1), lw.ones(2), np.ones(2)
    queue.enqueue((tensor, array))
    tensor += 1
    array += 1
    assert [x.tolist() for x in queue.dequeue()] == [[1, 1]] * 2


def test_enqueue_blocks_at_capacity_and_dequeue_when_empty(threads):
    queue = lw.FIFOQueue(1)
    taking = threads.submit(queue.dequeue)
    assert is_blocked(taking)
    queue.enqueue(1)
    assert taking.result().tolist() == 1
    queue.enqueue(2)
    adding = threads.submit(queue.enqueue, 3)
    assert is_blocked(adding)
    assert queue.dequeue().tolist() == 2
    adding.result()
    assert queue.dequeue(timeout=0).tolist() == 3


def test_timeouts_lose_nothing():
    queue = lw.FIFOQueue(1)
    with pytest.raises(TimeoutError, match=r"still empty after 0\.01 s"):
        queue.dequeue(timeout=0.01)
    queue.enqueue(1, timeout=float("inf"))
    with pytest.raises(errors.DeadlineExceededError, match="still full"):
        queue.enqueue(2, timeout=0)
    for timeout in (-1, float("nan")):
        with pytest.raises(errors.InvalidArgumentError, match="timeout"):
            queue.dequeue(timeout)
    assert (queue.dequeue().tolist(), queue.size) == (1, 0)


def test_close_wakes_every_waiter_and_keeps_the_elements(threads):
    empty, full = lw.FIFOQueue(1), lw.FIFOQueue(1)
    full.enqueue(7)
    waiters = [threads.submit(empty.dequeue) for _ in range(3)]
    waiters += [threads.submit(full.enqueue, 8) for _ in range(3)]
    assert all(map(is_blocked, waiters))
    empty.close()
    full.close()
    kinds = [type(waiter.exception(timeout=20)) for waiter in waiters]
    assert kinds == [errors.OutOfRangeError] * 3 + [errors.CancelledError] * 3
    assert [x.tolist() for x in full] == [7]


def test_many_producers_and_consumers_lose_nothing(threads):
    queue = lw.FIFOQueue(3)
    producers = [
        threads.submit(lambda n: [queue.enqueue([n, i]) for i in range(200)], n) for n in range(4)
    ]
    consumers = [threads.submit(lambda: [tuple(map(int, x)) for x in queue]) for _ in range(4)]
    for producer in producers:
        producer.result()
    queue.close()
    taken = [consumer.result() for consumer in consumers]
    assert sorted(x for share in taken for x in share) == [
        (n, i) for n in range(4) for i in range(200)
    ]
    for share in taken:
        assert sorted(share, key=lambda x: x[0]) == sorted(share)


def test_named_queues():
    queue = lw.FIFOQueue(1, name="batches")
    assert lw.get_queue("batches") is queue
    with pytest.raises(errors.AlreadyExistsError, match="batches"):
        lw.FIFOQueue(1, name="batches")
    with pytest.raises(errors.NotFoundError, match="the open ones are: 'batches'"):
        lw.get_queue("batch")
    queue.close()
    lw.FIFOQueue(1, name="batches").close()


@lw.kernel
def increment(x):
    x[cuda.grid(1)] += 1


def test_even_raw_launches_are_ordered_across_streams(sim):
    queue, gate = lw.FIFOQueue(1), threading.Event()
    increment[1, 4](x := lw.zeros(4))
    with lw.sim.checks("stream"):
        with sim.stream() as first:
            first.add_callback(lambda: gate.wait(20))
            increment[1, 4](x)
            queue.enqueue(x)
        with sim.stream():
            increment[1, 4](y := queue.dequeue())
        assert not first.is_idle()
        gate.set()
    assert y.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("element", "error"),
    [
        ((np.ones((2, 4), "f4"), 1), errors.InvalidArgumentError),
        ((np.ones((2, 3), "f8"), 1), errors.ArgumentTypeError),
        (np.ones((2, 3), "f4"), errors.InvalidArgumentError),
        ({"x": np.ones((2, 3), "f4"), "y": 1}, errors.InvalidArgumentError),
    ],
)
def test_a_declared_queue_refuses_other_elements(element, error):
    queue = lw.FIFOQueue(2, ["float32", "int64"], [(None, 3), ()])
    queue.enqueue([np.ones((5, 3), "f4"), 1])
    with pytest.raises(error, match=r"holds float32 of shape \(None, 3\), int64"):
        queue.enqueue(element)
    assert queue.size == 1


@pytest.mark.parametrize(
    "arguments", [(0,), (1, None, (2,)), (1, ["int8"], [(), ()]), (1, "int8", "big")]
)
def test_a_bad_declaration_is_refused(arguments):
    with pytest.raises(errors.InvalidArgumentError, match="queue"):
        lw.FIFOQueue(*arguments)


def test_a_trace_sees_the_declared_shapes_and_keeps_every_call(device):
    source, sink, seen = lw.FIFOQueue(4, "float32", (2, 3)), lw.FIFOQueue(4), []

    @lw.function
    def step():
        difference = source.dequeue() - source.dequeue()
        seen.append((difference.dtype, difference.shape))
        sink.enqueue(lw.sum(difference, axis=0))

    for value in (5, 1, 9, 2):
        source.enqueue(np.full((2, 3), value, np.float32))
    step()
    step()
    assert seen == [(lw.float32, (2, 3))]
    assert [sink.dequeue().tolist() for _ in range(2)] == [[8] * 3, [14] * 3]
    source.close()
    with pytest.raises(errors.OutOfRangeError):
        step()


def test_a_traced_dequeue_needs_a_declaration():
    with pytest.raises(errors.TracingError, match="declare"):
        lw.function(lw.FIFOQueue(1, "int8", (None,)).dequeue)()


def test_parallel_tensors_pass_through(registrations):
    queue, device = lw.FIFOQueue(1), lw.parallel_device(["sim:0", "sim:1"])
    queue.enqueue(device.replica_ids())
    assert [x.tolist() for x in device.unpack(queue.dequeue())] == [0, 1]
