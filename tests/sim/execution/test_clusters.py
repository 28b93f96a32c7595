"""Thread block clusters and their distributed shared memory."""

import numpy as np
import pytest

import lanewise as lw
from tests.sim.execution.kernels import Kernels, line_of

SOURCE = r"""
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define CLUSTERS(...) __global__ void __cluster_dims__(__VA_ARGS__)
#define RANK __clusterRelativeBlockRank()
__device__ void sync() { __cluster_barrier_arrive(); __cluster_barrier_wait(); }
template <class T> __device__ T* in_block(T* p, int rank) {
    return (T*)__cluster_map_shared_rank(p, rank);
}
__device__ unsigned offset(void* p) { return __cvta_generic_to_shared(p); }
__device__ void start(unsigned long long* barrier, int bytes) {
    if (threadIdx.x == 0) {
        PTX("mbarrier.init.shared.b64 [%0], 1;" :: "r"(offset(barrier)));
        PTX("fence.mbarrier_init.release.cluster;" ::);
        PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
            :: "r"(offset(barrier)), "r"(bytes));
    }
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
}
__device__ void await(unsigned long long* barrier) {
    for (int done = 0; !done;)
        PTX("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0;"
            "  selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(offset(barrier)));
}

extern "C" {
CLUSTERS(2, 2, 2) coordinates(int* out) {
    __shared__ int mine;
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    mine = block;
    sync();
    dim3 id = __clusterIdx(), count = __clusterGridDimInClusters();
    dim3 at = __clusterRelativeBlockIdx();
    int *last = in_block(&mine, __clusterSizeInBlocks() - 1), *row = out + 6 * block;
    row[0] = RANK;
    row[1] = (id.z * count.y + id.y) * count.x + id.x;
    row[2] = (at.z * __clusterDim().y + at.y) * __clusterDim().x + at.x;
    row[3] = *last;
    row[4] = __cluster_query_shared_rank(last);
    row[5] = __isShared(last);
    sync();
}

// The bins are spread over the cluster's blocks.
CLUSTERS(4) histogram(int* bins, const int* x) {
    extern __shared__ int part[];
    part[threadIdx.x] = 0;
    sync();
    int bin = x[blockIdx.x * blockDim.x + threadIdx.x];
    atomicAdd(in_block(part, bin / blockDim.x) + bin % blockDim.x, 1);
    sync();
    atomicAdd(bins + RANK * blockDim.x + threadIdx.x, part[threadIdx.x]);
}

__device__ __noinline__ void put(int* p, int value) { *p = value; }  // writes
__device__ __noinline__ int get(int* p) { return *p; }
// Each block hands values to the next. Bits of `skipped` leave out the three barriers.
CLUSTERS(2) pass_on(int* out, int skipped, int shift, int rank) {
    __shared__ int inbox[32], other[32];
    put(other + threadIdx.x, 1);
    if (!(skipped & 1)) sync();
    put(in_block(inbox, rank < 0 ? RANK ^ 1 : rank) + threadIdx.x + shift, blockIdx.x);
    if (skipped & 2) __syncthreads(); else sync();
    int value = inbox[threadIdx.x];
    if (RANK == (skipped & 8 ? 0 : 1)) value += get(in_block(other, RANK ^ 1) + threadIdx.x) - 1;
    put(out + blockIdx.x * 32 + threadIdx.x, value);
    if (!(skipped & 4)) sync();
}

CLUSTERS(2) through_global(int* data, int distance, int is_relaxed) {
    data[blockIdx.x] = blockIdx.x;
    if (is_relaxed) __cluster_barrier_arrive_relaxed(); else __cluster_barrier_arrive();
    __cluster_barrier_wait();
    if (blockIdx.x == 3) data[4] = data[3 - distance];
}

// Rank 1's write reaches the other cluster through rank 0's fence.
CLUSTERS(2) relay(int* data) {
    if (blockIdx.x == 1) data[0] = 7;
    sync();
    if (blockIdx.x == 0) { __threadfence(); atomicExch(data + 1, 1); }
    if (blockIdx.x == 2) { while (!atomicAdd(data + 1, 0)); __threadfence(); data[2] = data[0]; }
}

CLUSTERS(2) misuse(int how) {
    __shared__ volatile int never;
    never = 0;
    sync();
    if (how == 0) __cluster_barrier_wait();
    if (how == 1) { __cluster_barrier_arrive(); __cluster_barrier_arrive(); }
    if (how == 2 && RANK == 1 && threadIdx.x < 32) __syncthreads();
    if (how == 3 && RANK == 1) while (!never);
    if (how == 4 && threadIdx.x) return;
    sync();
}

// Each block gets 128 bytes from the other, in one of three ways.
CLUSTERS(2) send(int* out, const int* x, int how, int waits) {
    __shared__ alignas(16) int outbox[32], inbox[32];
    __shared__ unsigned long long barrier;
    outbox[threadIdx.x] = x[32 * blockIdx.x + threadIdx.x];
    PTX("fence.proxy.async;" ::);
    __syncthreads();
    start(&barrier, 128);
    unsigned there = offset(in_block(inbox, RANK ^ 1));
    unsigned signal = offset(in_block(&barrier, RANK ^ 1));
    if (how == 0)
        PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
            :: "r"(there + 4 * threadIdx.x), "r"(outbox[threadIdx.x]), "r"(signal));
    if (how == 1 && threadIdx.x == 0)
        PTX("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
            " [%0], [%1], 128, [%2];" :: "r"(there), "r"(offset(outbox)), "r"(signal));
    if (how == 2 && threadIdx.x == 0 && RANK == 1)
        PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            " [%0], [%1], 128, [%2], 3;" :: "r"(offset(inbox)), "l"(x), "r"(offset(&barrier)));
    if (waits) await(&barrier);
    out[32 * blockIdx.x + threadIdx.x] = inbox[threadIdx.x];
    sync();
}

// Rank 1 adds to rank 0's total, and then stores a value and arrives at rank 0's second barrier.
CLUSTERS(2) signal(int* out) {
    __shared__ unsigned total, value;
    __shared__ unsigned long long added, stored;
    if (threadIdx.x == 0) {
        total = 0;
        PTX("mbarrier.init.shared.b64 [%0], 1;" :: "r"(offset(&stored)));
    }
    start(&added, 128);
    if (RANK == 1) {
        PTX("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32"
            " [%0], %1, [%2];" :: "r"(offset(in_block(&total, 0))), "r"(threadIdx.x),
            "r"(offset(in_block(&added, 0))));
        if (threadIdx.x) return;
        *in_block(&value, 0) = 1000;
        PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
            :: "r"(offset(in_block(&stored, 0))));
    } else {
        await(&added);
        await(&stored);
        out[threadIdx.x] = total + value;
    }
}
}
"""
kernels = Kernels(SOURCE)


@pytest.fixture
def checked():
    with lw.device("sim"), lw.sim.checks("all"):
        yield


def pass_on(skipped=0, shift=0, rank=-1):
    kernels.pass_on[4, 32](out := np.zeros((4, 32), np.int32), skipped, shift, rank)
    return out


def fault_of(run, *arguments, **options):
    with pytest.raises(lw.errors.KernelFault) as caught:
        run(*arguments, **options)
    return caught.value


def test_blocks_know_their_places(gpu):
    kernels.coordinates[(4, 6, 2), 8](out := np.zeros((2, 6, 4, 6), np.int32))
    z, y, x = np.indices((2, 6, 4))
    rank, last = z % 2 * 4 + y % 2 * 2 + x % 2, ((z | 1) * 6 + (y | 1)) * 4 + (x | 1)
    expected = [rank, y // 2 * 2 + x // 2, rank, last, np.full_like(x, 7), rank == 7]
    np.testing.assert_array_equal(out, np.stack(expected, -1))


@pytest.mark.parametrize("checks", [(), ("all",)])
def test_a_histogram_in_distributed_shared_memory(sim, checks):
    x = np.random.default_rng(0).integers(256, size=64 * 64, dtype=np.int32)
    with lw.sim.checks(*checks):
        kernels.histogram[64, 64, None, 256](bins := np.zeros(256, np.int32), x)
    np.testing.assert_array_equal(bins, np.bincount(x, minlength=256))


def test_the_grid_must_be_a_multiple_of_the_cluster():
    with lw.device("sim"), pytest.raises(lw.errors.LaunchError, match="no multiple of the cluster"):
        kernels.relay[3, 1](np.zeros(3, np.int32))


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_synchronized_blocks_raise_no_alarm(checked, seed):
    with lw.sim.checks(seed=seed):
        assert (pass_on().T == [1, 0, 3, 2]).all()


def test_a_profile_counts_only_a_blocks_own_shared_memory():
    with lw.device("sim"), lw.sim.profile() as profile:
        pass_on()
    (launch,) = profile.launches
    assert (launch.shared_requests, launch.bank_conflicts) == (2 * 4, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shift": 1}, "128 of shared array 'inbox' in the block of rank 1, out of bounds"),
        ({"shift": -1}, "-4 of shared array 'inbox' in the block of rank 1, out of bounds"),
        ({"rank": 2}, "rank 2, but the cluster has only 2 blocks"),
        ({"skipped": 4}, "'other' in the block of rank 0, which has exited"),
    ],
)
def test_memory_faults(sim, options, words):
    fault = fault_of(pass_on, **options)
    assert fault.kind == "memory"
    assert words in str(fault)


@pytest.mark.parametrize(
    ("skipped", "words"),
    [
        (1, "may not have started yet"),
        (2, "put cluster.sync() between them"),
        (4 | 8, "may have exited by then"),
    ],
)
def test_each_missing_sync_is_a_race(checked, skipped, words):
    fault = fault_of(pass_on, skipped)
    assert fault.kind == "race"
    assert words in str(fault)


def test_the_barrier_orders_global_memory_within_a_cluster_only(checked):
    launch = kernels.through_global[4, 1]
    launch(data := np.zeros(5, np.int32), 1, 0)
    assert data[4] == 2
    assert fault_of(launch, data, 2, 0).kind == "race"
    assert fault_of(launch, data, 1, 1).kind == "race"


def test_a_fence_passes_on_what_the_cluster_wrote(checked):
    kernels.relay[4, 1](data := np.zeros(3, np.int32))
    assert data[2] == 7


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (0, "without having arrived"),
        (1, "again without having waited"),
        (2, "deadlock: it waits at"),
        (3, "deadlock: it spins"),
    ],
)
def test_sync_faults(how, words):
    with lw.device("sim") as sim:
        kernels.misuse[2, 64](4)
        sim.synchronize()
        kernels.misuse[2, 64](how)
        fault = fault_of(sim.synchronize)
    assert fault.kind == "sync"
    assert words in str(fault)
    assert f"how == {how}" in line_of(fault) or "sync()" in line_of(fault)


@pytest.mark.parametrize("how", range(3))
def test_asynchronous_stores_and_copies_between_blocks(checked, how):
    x, out = np.arange(64, dtype=np.int32).reshape(2, 32), np.zeros((2, 32), np.int32)
    kernels.send[2, 32](out, x, how, 1)
    np.testing.assert_array_equal(out, x[[0, 0] if how == 2 else [1, 0]])
    assert fault_of(kernels.send[2, 32], out, x, how, 0).kind == "race"


def test_remote_reductions_and_arrivals(checked):
    kernels.signal[2, 32](out := np.zeros(32, np.int32))
    assert (out == 1000 + sum(range(32))).all()


@pytest.mark.slow
def test_cooperative_groups(checked):
    source = """#include <cooperative_groups.h>
    __global__ void __cluster_dims__(2, 1, 1) neighbour(float* x) {
        __shared__ float mine;
        auto cluster = cooperative_groups::this_cluster();
        mine = 10 + cluster.block_rank();
        cluster.sync();
        if (cluster.block_rank() == 0) *x = *cluster.map_shared_rank(&mine, 1);
        cluster.sync();
    }"""
    lw.RawKernel(source, "neighbour")[2, 1](x := np.zeros(1, np.float32))
    assert x[0] == 11
