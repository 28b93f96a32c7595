"""A report leads to the cause: the calls, the element, and the program's own lines."""

import linecache

import numpy as np
import pytest
from numba import cuda, float32

import lanewise as lw
from tests.sim.execution.kernels import Kernels

CPP = Kernels(r"""
__device__ int at(const int* x, int i) { return x[i]; }
__device__ __noinline__ int apart(const int* x, int i) { return at(x, i) + 1; }
__device__ __noinline__ int down(const int* x, int n) { return n ? down(x, n - 1) * x[0] : x[99]; }
__global__ void nested(int* x, int first, int second) {
    int left = apart(x, first);
    int right = apart(x, second);
    x[0] = left + right;
}
__global__ void recursive(int* x, int n) { x[0] = down(x, n); }
__global__ void adds(float4* v, int i) { atomicAdd(&v[i].y, 1.0f); }
__global__ void tiled(int* x, int row) {
    __shared__ float tile[4][8 + 1];
    tile[row][threadIdx.x] = 1;
    x[0] = tile[x[1]][x[2]];
}
__global__ void indirect(long long* address) { *(int*)address[0] = 1; }
""")


def fault_of(launch, *arguments):
    with pytest.raises(lw.errors.KernelFault) as caught:  # noqa: PT012
        launch(*arguments)
        lw.device("sim").synchronize()
    return caught.value


def text_at(file, line):
    return linecache.getline(file, line).strip()


@pytest.mark.parametrize(("indices", "call"), [((9, 0), "int left"), ((0, 9), "int right")])
def test_the_stack_has_inlined_and_real_calls(sim, indices, call):
    x = lw.zeros(8, dtype=np.int32)
    fault = fault_of(CPP.nested[1, 1], x, *indices)
    assert [frame.function for frame in fault.stack] == ["at", "apart", "nested"]
    assert fault.stack[0][1:] == (fault.file, fault.line)
    assert text_at(*fault.stack[2][1:]).startswith(call)
    assert call in str(fault)
    assert text_at(*fault.launched_at) == "launch(*arguments)"
    assert text_at(*fault.allocated_at).startswith("x = lw.zeros(8")


def test_a_long_list_of_template_arguments_is_left_out_of_the_message(sim):
    source = f"""template <int... sizes> struct Tile {{
        static __device__ int at(const int* x) {{ return x[sizeof...(sizes)]; }}
    }};
    __global__ void first(int* x) {{ *x = Tile<{", ".join(map(str, range(50)))}>::at(x); }}"""
    fault = fault_of(lw.RawKernel(source, "first")[1, 1], lw.zeros(8, dtype=np.int32))
    assert "Tile<...>::at was called by first" in str(fault)
    assert "48, 49>::at" in fault.stack[0].function


def test_a_static_function_has_the_name_that_its_source_gives_it(sim):
    source = """namespace tiles { static __device__ int at(const int* x) { return x[9]; } }
    __global__ void first(int* x) { *x = tiles::at(x); }"""
    fault = fault_of(lw.RawKernel(source, "first")[1, 1], lw.zeros(8, dtype=np.int32))
    assert [frame.function for frame in fault.stack] == ["tiles::at", "first"]


def test_a_recursion_has_each_of_its_frames(sim):
    fault = fault_of(CPP.recursive[1, 1], lw.zeros(8, dtype=np.int32), 20)
    assert [frame.function for frame in fault.stack] == ["down"] * 21 + ["recursive"]
    assert "through 6 more calls" in str(fault)


def test_the_users_line_comes_before_a_librarys(sim):
    fault = fault_of(CPP.adds[1, 1], lw.zeros(32, dtype=np.float32), 11)
    assert [frame.function for frame in fault.stack] == ["adds"]
    assert "That is v[11], where the last element is v[7]" in str(fault)


def test_an_element_of_a_shared_array(sim):
    fault = fault_of(CPP.tiled[1, 3], lw.zeros(8, dtype=np.int32), 5)
    assert "That is tile[5][0], where the last element is tile[3][8]" in str(fault)


def test_where_a_tensor_was_freed(sim):
    gone = lw.zeros(8, dtype=np.int32)
    address = lw.asarray(np.array([gone.address]))
    del gone
    fault = fault_of(CPP.indirect[1, 1], address)
    assert text_at(*fault.allocated_at).startswith("gone = lw.zeros")
    assert text_at(*fault.freed_at) == "del gone"
    assert "It was freed at" in str(fault)


@cuda.jit(device=True)
def corner(x, row):
    return x[row, 2]


@lw.kernel
def corners(x, row):
    tile = cuda.shared.array((2, 4), float32)
    tile[x.shape[0] - 3, 1] = corner(x, row)
    cuda.syncthreads()
    x[0, 0] = tile[cuda.threadIdx.x, 1]


def test_python_has_its_names_and_indices(sim):
    fault = fault_of(corners[1, 1], lw.zeros((3, 5), dtype=np.float32), 4)
    assert [frame.function for frame in fault.stack] == ["corner", "corners"]
    assert (fault.details["index"], fault.details["shape"]) == ((4, 2), (3, 5))
    fault = fault_of(corners[1, 1], lw.zeros((6, 5), dtype=np.float32), 0)
    assert "That is tile[3, 1], where tile has the shape (2, 4)" in str(fault)
