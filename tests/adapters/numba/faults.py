"""What the simulator adds to numba.cuda. These need `--lanewise-check=all`."""

import gc
import linecache
import pickle
import threading
import time
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda, float32
from numba.cuda.cudadrv.driver import CudaAPIError

import lanewise as lw

pytestmark = pytest.mark.filterwarnings("ignore:Grid size|Host array")


def fault_of(launch):
    with pytest.raises(lw.errors.KernelFault) as caught:  # noqa: PT012
        launch()
        cuda.synchronize()
    fault = caught.value
    return fault, linecache.getline(fault.file, fault.line).strip()


def test_the_host_uses_what_nothing_wrote():
    array = cuda.device_array(4)
    array[:2] = 1
    assert array.copy_to_host()[:2].sum() == array[0] + array[1] == 2
    for use in (lambda: array.copy_to_host().sum(), lambda: array[3]):
        fault, line = fault_of(use)
        assert (fault.kind, line.startswith("for use in")) == ("init", True)


@pytest.mark.parametrize("make", [cuda.managed_array, cuda.mapped_array])
def test_memory_that_the_host_shares(make):
    array, pinned, stream = make(8), cuda.pinned_array(8), cuda.stream()
    assert fault_of(lambda: increment[1, 8](make(8)))[0].kind == "init"
    array[:], fives = 1, cuda.to_device(np.full(8, 5.0))
    increment[1, 8, stream](array)
    fives.copy_to_host(pinned, stream=stream)
    time.sleep(0.05)
    assert (array.sum(), pinned.sum()) == (8, 0)
    fault, line = fault_of(stream.synchronize)
    assert (fault.kind, "copy_to_host(pinned" in line) == ("stream", True)
    assert (array.sum(), pinned.sum()) == (16, 40)


@cuda.jit(device=True)
def put(array, i):
    array[i] = i


@cuda.jit
def count(scale, pair):
    put(pair[1], cuda.grid(1))


@pytest.mark.parametrize("make", [np.zeros, cuda.device_array, cuda.managed_array])
def test_an_overrun_names_the_line_and_the_argument(make):
    with lw.sim.checks("no-index"):
        fault, line = fault_of(lambda: count[1, 33](1j, (make(64), make(32))))
    assert (fault.kind, fault.kernel, fault.thread) == ("memory", "count", (32, 0, 0))
    assert (line, fault.details["array"]) == ("array[i] = i", "pair[1]")
    assert isinstance(fault, CudaAPIError)
    assert fault.code.name == "CUDA_ERROR_ILLEGAL_ADDRESS"
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def test_only_the_faulty_result_is_spoilt():
    good, bad = cuda.to_device(np.ones(4)), cuda.device_array(4)
    fault_of(lambda: count[1, 5](1j, (good, bad)))
    assert good.copy_to_host().tolist() == [1] * 4
    with pytest.raises(lw.errors.KernelFault):
        bad.copy_to_host()
    count[1, 4](1j, (good, bad))
    assert bad.copy_to_host().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"debug": True, "opt": False}])
def test_a_race_in_any_thread(options):
    @cuda.jit(**options)
    def rotate(out):
        tile = cuda.shared.array(64, float32)
        tile[cuda.threadIdx.x] = cuda.threadIdx.x
        out[cuda.threadIdx.x] = tile[63 - cuda.threadIdx.x]

    found = []
    thread = threading.Thread(target=lambda: found.extend(fault_of(lambda: rotate[1, 64](out))))
    out = np.zeros(64)
    thread.start()
    thread.join()
    assert (found[0].kind, "tile" in found[1]) == ("race", True)


@cuda.jit
def increment(x):
    x[cuda.grid(1)] += 1


@cuda.jit
def store_if_positive(out, x):
    if x[0] > 0:
        out[0] = 1


def test_unwritten_memory():
    fault, line = fault_of(lambda: store_if_positive[1, 1](np.zeros(1), cuda.device_array(1)))
    assert (fault.kind, line) == ("init", "if x[0] > 0:")


def test_memory_written_through_a_captured_pointer_is_defined():
    hidden, out = cuda.device_array(1), np.zeros(1)

    @cuda.jit
    def write():
        hidden[0] = 1

    write[1, 1]()
    store_if_positive[1, 1](out, hidden)
    assert out[0] == 1


def test_a_race_on_a_captured_array():
    total = cuda.to_device(np.zeros(1, np.int64))

    @cuda.jit
    def add_up():
        total[0] += cuda.threadIdx.x

    fault, _ = fault_of(lambda: add_up[1, 64]())
    assert fault.kind == "race"


def test_streams_with_no_event_between_them():
    x, streams = cuda.to_device(np.zeros(8)), (cuda.stream(), cuda.stream())
    fault, _ = fault_of(lambda: [increment[1, 8, stream](x) for stream in streams])
    assert fault.kind == "stream"


def test_a_fault_in_linked_cpp_names_its_line(tmp_path):
    (source := tmp_path / "wild.cu").write_text(
        'extern "C" __device__ int peek(int* result, long long address) {\n'
        "    *result = *(int*)address;\n"
        "    return 0;\n}"
    )
    peek = cuda.declare_device("peek", "int32(int64)", link=str(source))

    @cuda.jit
    def call(out, address):
        out[0] = peek(address)

    fault, line = fault_of(lambda: call[1, 1](np.zeros(1), 8))
    assert (fault.file, line) == (str(source), "*result = *(int*)address;")
    managed, out = cuda.managed_array(2, np.int32), np.zeros(1)
    managed[1] = 7
    call[1, 1](out, managed.ctypes.data + 4)
    assert out[0] == 7


def test_a_fault_in_cpp_with_no_file_names_the_call():
    code = cuda.CUSource('extern "C" __device__ int peek(int* r) { *r = *(int*)8; return 0; }')
    peek = cuda.declare_device("peek", "int32()", link=code)

    @cuda.jit
    def call(out):
        out[0] = peek()

    assert fault_of(lambda: call[1, 1](np.zeros(1)))[1] == "out[0] = peek()"


def test_another_librarys_device_array_is_refused():
    host = np.zeros(8)
    foreign = SimpleNamespace(__cuda_array_interface__=host.__array_interface__)
    with pytest.raises(NotImplementedError, match="not the simulator's"):
        increment[1, 8](foreign)


def test_machine_code_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"mine\.cubin is machine code"):
        cuda.jit("void()", link=[cuda.Cubin(b"\x7fELF", name="mine.cubin")])(lambda: None)


def test_memory_is_returned():
    def in_use():
        gc.collect()
        cuda.current_context().memory_manager.deallocations.clear()
        return cuda.current_context().get_memory_info().free

    before = in_use()
    for _ in range(20):
        increment[1, 8](np.zeros(1 << 16))
        increment[1, 8](cuda.to_device(np.zeros(1 << 16)))
    assert in_use() == before


def test_numbas_own_look_at_an_unwritten_element_is_no_fault():
    @numba.vectorize(["float64(float64, float64)"], target="cuda")
    def add(a, b):
        return a + b

    with lw.sim.checks("init"):
        assert add(1.0, cuda.to_device(np.arange(3.0))).copy_to_host().tolist() == [1, 2, 3]
