// Kernels that are right, named good_*, and near misses of them, named for the check that finds
// them. Each runs as 4 blocks of 64 threads. `x` has 256 of the numbers 1-8, `zeros` has 256 zeros,
// and nothing has written `out` or `scratch`.
#include <cuda/atomic>
#include <cuda_fp16.h>

#define KERNEL(name) \
    extern "C" __global__ void name(float* out, const float* x, int* zeros, int* scratch, int n)
#define T ((int)threadIdx.x)
#define B ((int)blockIdx.x)
#define I (B * 64 + T)
#define ALL 0xFFFFFFFFu

// Stores of one value

KERNEL(good_everyone_stores_then_reads) {
    __shared__ float scale[2];
    scale[n & 1] = x[B];
    out[I] = x[I] * scale[n >> 9];
}

KERNEL(good_each_warp_stores_then_reads) {
    __shared__ float scale;
    if (T % 32 == 5) scale = x[B];
    __syncwarp();
    out[I] = scale;
}

KERNEL(good_each_block_stores_then_reads) {
    if (T == 9) scratch[0] = n;
    __syncthreads();
    out[I] = scratch[0];
}

KERNEL(good_flags_of_every_width) {
    if (x[I] > 2) {
        ((char*)scratch)[1] = 1;
        ((short*)scratch)[1] = -2;
        ((double*)scratch)[1] = 0.1;
        ((int4*)scratch)[1] = make_int4(1, 2, 3, n);
    }
}

template <bool barrier> __device__ void any_above(float* out, const float* x) {
    __shared__ int found;
    found = 0;
    __syncthreads();
    if (T % 32 == 1 || T % 32 == 2 || x[I] > 8) found = 1;
    barrier ? __syncthreads() : __syncwarp(1u << T % 32);
    if (T == 63) out[B] = found;
}
KERNEL(good_any_above) { any_above<true>(out, x); }
KERNEL(race_any_above) { any_above<false>(out, x); }

KERNEL(race_flag_read_by_the_last_block) {
    if (B < 3 && x[I] > 2) zeros[0] = 1;
    __syncthreads();
    if (I == 255) out[0] = zeros[0];
}

// Atomics

template <bool barrier> __device__ void count(float* out, const float* x) {
    __shared__ int counter;
    if (T == 0) counter = 0;
    if (barrier) __syncthreads();
    atomicAdd(&counter, (int)x[I]);
    __syncthreads();
    out[I] = counter;
}
KERNEL(good_counter_cleared) { count<true>(out, x); }
KERNEL(race_counter_cleared) { count<false>(out, x); }

KERNEL(good_total_cleared_by_its_block) {
    if (T == 0) out[B] = 0;
    __syncthreads();
    atomicAdd(&out[B], x[I]);
}

KERNEL(race_total_cleared_by_the_first_block) {
    if (I == 0) out[0] = 0;
    __syncthreads();
    atomicAdd(out, x[I]);
}

KERNEL(race_total_read_by_the_last_block) {
    atomicAdd(zeros, 1);
    __syncthreads();
    if (I == 255) out[0] = zeros[0];
}

KERNEL(good_float_maximum_by_swapping) {
    int seen = *zeros, assumed;
    do {
        assumed = seen;
        seen = atomicCAS(zeros, assumed, __float_as_int(fmaxf(x[I], __int_as_float(assumed))));
    } while (seen != assumed);
}

KERNEL(good_double_sum_by_swapping) {
    unsigned long long *total = (unsigned long long*)zeros, seen = *total, assumed;
    do {
        assumed = seen;
        seen = atomicCAS(total, assumed, __double_as_longlong(x[I] + __longlong_as_double(assumed)));
    } while (seen != assumed);
}

KERNEL(good_byte_sum_by_swapping) {
    unsigned *word = (unsigned*)zeros + T / 4, shift = T % 4 * 8, seen = *word, assumed;
    do {
        assumed = seen;
        unsigned sum = (assumed >> shift) + 1 & 255;
        seen = atomicCAS(word, assumed, assumed & ~(255u << shift) | sum << shift);
    } while (seen != assumed);
}

KERNEL(good_halves_added_beside_stores) {
    __half* halves = (__half*)zeros;
    atomicAdd(&halves[2 * (T % 4)], __float2half(1));
    if (I < 4) halves[2 * I + 1] = x[I];
}

KERNEL(good_volatile_look_before_an_atomic) {
    if (x[I] > *(volatile int*)zeros) atomicMax(zeros, (int)x[I]);
}

KERNEL(good_queue) {
    __shared__ int length, start;
    __shared__ float kept[64];
    if (T == 0) length = 0;
    __syncthreads();
    if (x[I] > 4) kept[atomicAdd(&length, 1)] = x[I];
    __syncthreads();
    if (T == 0) start = atomicAdd(zeros, length);
    __syncthreads();
    if (T < length) out[start + T] = kept[T];
}

KERNEL(good_winner_of_a_swap_owns_the_slot) {
    int key = x[I];
    if (atomicCAS(&zeros[key], 0, 1) == 0) out[key] = I;
}

// Fences

template <cuda::memory_order store, cuda::memory_order load>
__device__ void relay(float* out, const float* x, int* flags) {
    using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
    if (T == 0 && B) while (!Flag(flags[B - 1]).load(load)) {}
    __syncthreads();
    out[I] = x[I] + (B ? out[63 - T] + out[I - 64] : 0);
    __syncthreads();
    if (T == 7) Flag(flags[B]).store(1, store);
}
KERNEL(good_relay) { relay<cuda::memory_order_release, cuda::memory_order_acquire>(out, x, zeros); }
KERNEL(race_relay) { relay<cuda::memory_order_relaxed, cuda::memory_order_acquire>(out, x, zeros); }

KERNEL(good_last_block) {
    int *done = zeros, *partial = scratch;
    __shared__ bool last;
    partial[I] = I;
    __threadfence();
    __syncthreads();
    if (T == 0) last = atomicInc((unsigned*)done, 3) == 3;
    __syncthreads();
    if (last) out[T] = partial[T] + partial[T + 64] + partial[T + 128] + partial[T + 192];
}

KERNEL(good_lock_held_by_a_block) {
    if (T == 0) {
        while (atomicCAS(zeros, 0, 1)) {}
        __threadfence();
    }
    __syncthreads();
    zeros[1 + (T + B) % 64] += x[I];
    __syncthreads();
    if (T == 0) {
        __threadfence();
        atomicExch(zeros, 0);
    }
}

KERNEL(good_locks_in_shared_memory) {
    __shared__ int locks[4];
    __shared__ float sums[4];
    if (T < 4) locks[T] = sums[T] = 0;
    __syncthreads();
    for (bool done = false; !done;)
        if ((done = !atomicExch_block(&locks[T % 4], 1))) {
            __threadfence_block();
            sums[T % 4] += x[I];
            __threadfence_block();
            atomicExch_block(&locks[T % 4], 0);
        }
    __syncthreads();
    out[I] = sums[T % 4];
}

KERNEL(good_flag_between_warps) {
    __shared__ volatile int ready;
    __shared__ float tile[32];
    if (T == 0) ready = 0;
    __syncthreads();
    if (T >= 32) {
        tile[T - 32] = x[I];
        __syncwarp();
        __threadfence_block();
        if (T == 32) ready = 1;
    } else {
        while (!ready) {}
        __threadfence_block();
        out[I] = tile[T];
    }
}

KERNEL(good_tree_climbed_by_the_second_to_arrive) {
    int node = 128 + I / 2;
    if (I % 2) return;
    out[node] = x[I];
    for (; node > 1; node /= 2) {
        __threadfence();
        if (!atomicAdd(&zeros[node / 2], 1)) return;
        __threadfence();
        out[node / 2] = out[node] + out[node ^ 1];
    }
}

// The programming guide's sum, and the sample threadFenceReduction. Neither has a second fence.
template <class Data, bool fence> __device__ void ticket_sum(float* out, Data* partial, int* count) {
    __shared__ bool last;
    if (T == 0) {
        partial[B] = B;
        if (fence) __threadfence();
        last = atomicInc((unsigned*)count, 4) == 3;
    }
    __syncthreads();
    if (last && T < 4) out[T] = partial[T];
    if (last && T == 0) *count = 0;
}
KERNEL(good_ticket) { ticket_sum<int, true>(out, scratch, zeros); }
KERNEL(good_ticket_volatile) { ticket_sum<volatile int, true>(out, scratch, zeros); }
KERNEL(race_ticket_volatile) { ticket_sum<volatile int, false>(out, scratch, zeros); }

template <bool fence> __device__ void sum_then_ticket(float* out, int* zeros) {
    if (T) return;
    atomicAdd(zeros + 1, B);
    if (fence) __threadfence();
    if (atomicAdd(zeros, 1) < 3) return;
    __threadfence();
    out[0] = zeros[1];
}
KERNEL(good_sum_then_ticket) { sum_then_ticket<true>(out, zeros); }
KERNEL(race_sum_then_ticket) { sum_then_ticket<false>(out, zeros); }

template <class Data> __device__ void lock_with_one_fence(Data* total, int* lock) {
    if (T % 32) return;
    while (atomicCAS(lock, 0, 1)) {}
    *total = *total + 1;
    __threadfence();
    atomicExch(lock, 0);
}
KERNEL(good_lock_around_volatile) { lock_with_one_fence<volatile int>(zeros + 1, zeros); }
KERNEL(race_lock_with_no_acquire) { lock_with_one_fence<int>(zeros + 1, zeros); }

KERNEL(race_flag_and_barrier_with_no_acquire) {
    if (I == 0) scratch[0] = n, __threadfence(), *(volatile int*)zeros = 1;
    if (T == 0) while (!*(volatile int*)zeros) {}
    __syncthreads();
    if (B) out[I] = scratch[0];
}

// CUB's selection in place. A block may move its items over those that all earlier blocks have read.
template <bool barrier> __device__ void shift_in_place(float* out, int* items, int* flags) {
    using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
    int item = out[I] = items[I] + I;
    if (barrier) __syncthreads();
    if (T == 0) {
        while (B && !Flag(flags[B - 1]).load(cuda::memory_order_relaxed)) {}
        Flag(flags[B]).store(1, cuda::memory_order_relaxed);
    }
    __syncthreads();
    if (T < 16) items[16 * B + T] = item;
}
KERNEL(good_shift_in_place) { if (B < 3) shift_in_place<true>(out, zeros, zeros + 252); }
KERNEL(race_shift_in_place) { if (B < 3) shift_in_place<false>(out, zeros, zeros + 252); }

// A barrier of all blocks, on a counter that only rises
template <bool twice> __device__ void counted_sweeps(float* out, int* count, int* ring) {
    int goal = 0;
    auto meet = [&] {
        __syncthreads();
        if (T == 0) {
            __threadfence();
            atomicAdd(count, 1);
            for (goal += 4; *(volatile int*)count < goal;) {}
            __threadfence();
        }
        __syncthreads();
    };
    ring[I] = I;
    meet();
    // Only the first block reads, and the write that is too early is the last block's.
    if (B == 0) out[I] = ring[255 - I];
    if (twice) meet();
    ring[I] = -I;
    meet();
}
KERNEL(good_counted_barrier) { counted_sweeps<true>(out, zeros, scratch); }
KERNEL(race_counted_barrier) { counted_sweeps<false>(out, zeros, scratch); }

// Volatile

KERNEL(good_flag_that_carries_its_value) {
    volatile int* sums = zeros;
    int before = 1;
    if (T == 0 && B) while (!(before = sums[B - 1])) {}
    if (T == 0) sums[B] = out[B] = before + x[B];
}

KERNEL(good_search_that_stops_early) {
    __shared__ int stop;
    for (int k = 0; k < n / 64; k++) {
        if (T == 0) stop = *(volatile int*)zeros;
        __syncthreads();
        if (stop) return;
        if (x[64 * k + T] > 7) *(volatile int*)zeros = 1;
        __syncthreads();
    }
}

KERNEL(good_fences_as_the_guide_shows_them) {
    volatile int *X = zeros, *Y = zeros + 1;
    if (I == 0) *X = 10, __threadfence(), *Y = 20;
    if (I == 200) {
        int b = *Y;
        __threadfence();
        out[0] = *X, out[1] = b;
    }
}

KERNEL(good_volatile_stores_of_one_value) {
    __shared__ volatile int scale[2];
    scale[n & 1] = n;
    out[I] = scale[n >> 9];
}

KERNEL(race_fence_for_a_barrier) {
    __shared__ volatile float tile[64];
    tile[T] = x[I];
    __threadfence_block();
    out[I] = tile[T ^ 32];
}

KERNEL(race_volatile_in_global_memory) {
    volatile int* data = zeros;
    data[I] = I + 1;
    out[I] = data[I ^ 32];
}

template <bool meets> __device__ void largest(float* out, const float* x, int n) {
    __shared__ volatile float tops[128];
    tops[T] = x[I], tops[T + 64] = x[T];
    __syncthreads();
    for (int step = n / 4; step; step /= 2) {
        if (T < step && tops[T + step] > tops[T]) tops[T] = tops[T + step];
        if (meets) __syncthreads();
    }
    if (T == 0) out[B] = tops[0];
}
KERNEL(good_volatile_maximum) { largest<true>(out, x, n); }
KERNEL(race_volatile_maximum) { largest<false>(out, x, n); }

__device__ __noinline__ int peek(volatile int* word) { return *word; }

template <int use> __device__ void count_without_a_barrier(float* out, const float* x) {
    __shared__ volatile int count;
    if (T == 0) count = 0;
    __syncthreads();
    if (T == 0) count = x[B];
    if (use == 0 && T < count) out[I] = 1;
    for (int k = 0, end = use == 1 ? count : 0; k < end; k++) out[I] = x[k];
    if (use == 2) out[I] = peek(&count);
    if (use == 3) while (!peek(&count)) {}
}
KERNEL(race_volatile_bound_of_a_branch) { count_without_a_barrier<0>(out, x); }
KERNEL(race_volatile_bound_of_a_loop) { count_without_a_barrier<1>(out, x); }
KERNEL(race_volatile_data_from_a_function) { count_without_a_barrier<2>(out, x); }
KERNEL(good_polling_through_a_function) { count_without_a_barrier<3>(out, x); }

// A test for equality is how flags are used, so it is found only if it may read garbage.
template <int use, bool meets> __device__ void volatile_table(float* out, const float* x) {
    __shared__ volatile int words[64];
    if (use != 1) words[T] = 0, __syncthreads();
    words[T] = (int)x[I] * 7;
    if (meets) __syncthreads();
    if (use == 0) for (int k = 0; k < words[0]; k++) out[I] += x[k];
    if (use == 1 && x[I] * 7 == words[0]) out[I] = 1;
    int low = 0;
    for (int high = 63; use == 2 && low < high;) {
        int middle = (low + high) / 2;
        if (words[middle] < x[I] * 7) low = middle + 1;
        else high = middle;
    }
    if (use == 2) out[I] = low;
}
KERNEL(good_volatile_end_of_a_loop) { out[I] = 0, volatile_table<0, true>(out, x); }
KERNEL(race_volatile_end_of_a_loop) { out[I] = 0, volatile_table<0, false>(out, x); }
KERNEL(good_volatile_key) { volatile_table<1, true>(out, x); }
KERNEL(race_volatile_key) { volatile_table<1, false>(out, x); }
KERNEL(good_volatile_bisection) { volatile_table<2, true>(out, x); }
KERNEL(race_volatile_bisection) { volatile_table<2, false>(out, x); }

KERNEL(good_volatile_queue_between_warps) {
    __shared__ volatile int tail, items[8];
    if (T == 0) tail = 0;
    __syncthreads();
    if (T == 32) for (int k = 0; k < n / 32; k++) items[k] = k, __threadfence_block(), tail = k + 1;
    for (int head = 0; T == 0 && head < n / 32;)
        for (; head < tail; head++) out[B * 8 + head] = items[head];
}

KERNEL(good_flags_polled_in_turn) {
    __shared__ volatile int ready[4];
    if (T < 4) ready[T] = 0;
    __syncthreads();
    if (T == 32) ready[n / 100] = 1;
    int k = 0;
    while (T == 0 && !ready[k]) k = (k + 1) % 4;
    out[I] = k;
}

KERNEL(good_polling_that_gives_up) {
    __shared__ volatile int step;
    if (T == 0) step = 0;
    __syncthreads();
    if (T == 32) step = n;
    int turns = 0;
    while (T == 0 && step < n && turns < n) turns++;
    out[I] = turns;
}

enum Cleared { BEFORE_A_BARRIER, BY_ONE_THREAD, BY_EVERY_THREAD };

template <Cleared cleared> __device__ void stop_flag(float* out, const float* x) {
    __shared__ volatile int stop;
    if (T == 0 || cleared == BY_EVERY_THREAD) stop = 0;
    if (cleared == BEFORE_A_BARRIER) __syncthreads();
    if (!stop) out[I] = x[I];
    if (T == 0) stop = 1;
}
KERNEL(good_flag_cleared_before_a_barrier) { stop_flag<BEFORE_A_BARRIER>(out, x); }
KERNEL(good_flag_cleared_by_every_thread) { stop_flag<BY_EVERY_THREAD>(out, x); }
KERNEL(race_flag_cleared_with_no_barrier) { stop_flag<BY_ONE_THREAD>(out, x); }

template <bool meets> __device__ void until_settled(float* out, const float* x) {
    __shared__ volatile int changed;
    float value = x[I];
    do {
        if (meets) __syncthreads();
        if (T == 0) changed = 0;
        __syncthreads();
        if (value > 1) value--, changed = 1;
        __syncthreads();
    } while (changed > 0);
    out[I] = value;
}
KERNEL(good_volatile_mark_of_change) { until_settled<true>(out, x); }
KERNEL(race_volatile_mark_reset_too_early) { until_settled<false>(out, x); }

KERNEL(good_stop_flag_between_warps) {
    __shared__ volatile int found;
    if (T == 0) found = -1;
    __syncthreads();
    if (found >= 0) return;
    if (x[I] > 7) found = T;
}

KERNEL(good_queue_that_a_loop_watches) {
    volatile int* tail = zeros;
    if (I == 255) for (int k = 1; k <= 3; k++) scratch[k] = k, __threadfence(), *tail = k;
    for (int head = 0; I == 0 && head < n / 80;)
        if (*tail > head) __threadfence(), out[head] = scratch[head + 1], head++;
}

KERNEL(good_one_look_at_a_count) {
    volatile int* count = zeros;
    if (I == 0) scratch[0] = n, __threadfence(), *count = 5;
    if (I == 200 && *count > n / 64) __threadfence(), out[0] = scratch[0];
}

KERNEL(good_one_look_at_the_other_warps_flag) {
    __shared__ volatile int ready[2];
    __shared__ float sums[2];
    if (T < 2) ready[T] = 0;
    __syncthreads();
    if (T % 32) return;
    sums[T / 32] = x[I];
    __threadfence_block();
    ready[T / 32] = 1;
    if (ready[1 - T / 32]) __threadfence_block(), out[I] = sums[1 - T / 32];
}

KERNEL(good_flag_beside_a_named_barrier) {
    __shared__ volatile int stop;
    if (T == 0) stop = 0;
    __syncthreads();
    if (T == 32) stop = 1;
    for (int k = 0; T < 32 && k < n / 64; k++) {
        if (!stop) out[I] = k;
        asm volatile("bar.sync 1, 32;");
    }
}

KERNEL(good_visited_marks) {
    volatile int* visited = zeros;
    if (!visited[(int)x[I]]) visited[(int)x[I]] = 1;
}

KERNEL(race_past_the_cache) {
    __stcg(zeros + I, I + 1);
    out[I] = __ldcg(zeros + (I ^ 64));
}

KERNEL(race_store_of_one_value_to_another_word) {
    __shared__ int flags[2];
    if (T < 2) flags[T] = 0;
    __syncthreads();
    if (T < 2 || T > 61) flags[T / 32] = 1;
    __syncwarp();
    if (T == 63) out[B] = flags[n >> 9];
}

// Asynchronous copies

#define SHARED(pointer) "r"((unsigned)__cvta_generic_to_shared(pointer))

// The slips are to reuse the source before any wait, and to read back before the whole wait.
template <int slip> __device__ void bulk_store(float* out, int* scratch) {
    __shared__ __align__(16) int tile[64];
    tile[T] = I;
    __syncthreads();
    if (T == 0) {
        asm volatile("fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
                     "cp.async.bulk.commit_group;" ::"l"(scratch + I), SHARED(tile) : "memory");
        if (slip != 1) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
    __syncthreads();
    tile[T] = 0;
    if (T == 0 && slip != 2) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncthreads();
    out[I] = scratch[I] + tile[T ^ 1];
}
KERNEL(good_bulk_store) { bulk_store<0>(out, scratch); }
KERNEL(race_bulk_source_reused) { bulk_store<1>(out, scratch); }
KERNEL(race_bulk_store_read_back) { bulk_store<2>(out, scratch); }

#define PROXY_FENCE asm volatile("fence.proxy.async;" ::: "memory")

enum Fenced { BY_NOBODY, BY_WRITERS, BY_COPIER, TOO_EARLY, BY_ONE_WRITER, BY_ANOTHER_THREAD };

template <Fenced fenced> __device__ void store_tile(int* scratch) {
    __shared__ __align__(16) int tile[64];
    if (fenced == TOO_EARLY) PROXY_FENCE;
    tile[T] = I;
    if (fenced == BY_WRITERS || (fenced == BY_ONE_WRITER && T == 0)) PROXY_FENCE;
    __syncthreads();
    if ((fenced == BY_COPIER && T == 63) || (fenced == BY_ANOTHER_THREAD && T == 0)) PROXY_FENCE;
    if (T == 63)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
                     "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                     ::"l"(scratch + B * 64), SHARED(tile) : "memory");
}
KERNEL(good_proxy_fence_by_the_writers) { store_tile<BY_WRITERS>(scratch); }
KERNEL(good_proxy_fence_by_the_copier) { store_tile<BY_COPIER>(scratch); }
KERNEL(race_no_proxy_fence) { store_tile<BY_NOBODY>(scratch); }
KERNEL(race_proxy_fence_too_early) { store_tile<TOO_EARLY>(scratch); }
KERNEL(race_proxy_fence_by_one_writer) { store_tile<BY_ONE_WRITER>(scratch); }
KERNEL(race_proxy_fence_that_the_copier_misses) { store_tile<BY_ANOTHER_THREAD>(scratch); }

template <bool fences> __device__ void load_own_results(float* out, int* scratch) {
    __shared__ __align__(16) int tile[64];
    __shared__ unsigned long long full;
    scratch[I] = I;
    if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::SHARED(&full) : "memory");
    if (fences) PROXY_FENCE;
    __syncthreads();
    if (T == 0)
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%1], [%2], 256, [%0];" ::SHARED(&full), SHARED(tile), "l"(scratch + I) : "memory");
    asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], 0;"
                 "@!p bra again; }" ::SHARED(&full) : "memory");
    out[I] = tile[T];
}
KERNEL(good_proxy_fence_in_global_memory) { load_own_results<true>(out, scratch); }
KERNEL(race_no_proxy_fence_in_global_memory) { load_own_results<false>(out, scratch); }

template <int awaited> __device__ void two_bulk_loads(float* out, const float* x) {
    __shared__ __align__(16) float tiles[2][64];
    __shared__ unsigned long long full[2];
    for (int k = 0; k < 2 && T == 0; k++)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                     "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%1], [%2], 256, [%0];" ::SHARED(full + k), SHARED(tiles[k]), "l"(x) : "memory");
    __syncthreads();
    for (int k = 0; k < 2; k++) {
        asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], 0;"
                     "@!p bra again; }" ::SHARED(full + (k ^ awaited)) : "memory");
        out[I] = tiles[k][T];
    }
}
KERNEL(good_two_bulk_loads) { two_bulk_loads<0>(out, x); }
KERNEL(race_wrong_mbarrier) { two_bulk_loads<1>(out, x); }

// Neighbours

KERNEL(good_neighbouring_bytes) {
    __shared__ char bytes[64];
    bytes[T] = x[I];
    ((char*)scratch)[I] = T;
    __syncthreads();
    out[I] = ((int*)bytes)[T / 4] + scratch[I / 4];
}

KERNEL(race_neighbouring_bits) {
    struct Bits { unsigned low : 4, high : 4; };
    Bits& bits = ((Bits*)zeros)[I / 2];
    if (T % 2) bits.low = x[I];
    else bits.high = x[I];
}

KERNEL(good_red_and_black) {
    if (I % 2 && I < 255) zeros[I] = zeros[I - 1] + zeros[I + 1] + I;
}

KERNEL(good_double_buffer) {
    __shared__ float tiles[2][64];
    float value = x[I];
    for (int step = 0; step < n / 32; step++) {
        tiles[step & 1][T] = value;
        __syncthreads();
        value += tiles[step & 1][63 - T];
    }
    out[I] = value;
}

KERNEL(good_sort_by_swaps) {
    __shared__ float keys[64];
    keys[T] = x[I];
    for (int step = 0; step < n / 4; step++) {
        __syncthreads();
        if (T % 2 == step % 2 && T < 63 && keys[T] > keys[T + 1]) {
            float larger = keys[T];
            keys[T] = keys[T + 1];
            keys[T + 1] = larger;
        }
    }
    __syncthreads();
    out[I] = keys[T];
}

template <bool barrier> __device__ float block_sum(float value) {
    __shared__ float partial[32];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL, value, step);
    if (barrier) __syncthreads();
    if (T % 32 == 0) partial[T / 32] = value;
    __syncthreads();
    value = T % 32 < blockDim.x / 32 ? partial[T % 32] : 0;
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL, value, step);
    return value;
}
KERNEL(good_two_sums) { out[I] = block_sum<true>(x[I] - block_sum<true>(x[I])); }
KERNEL(race_two_sums) { out[I] = block_sum<false>(x[I] - block_sum<false>(x[I])); }

// Unwritten memory

struct Padded { char tag; double value; short count; };

KERNEL(good_padding_through_every_space) {
    __shared__ Padded items[8];
    Padded own[4];
    if (T < 8) items[T].tag = 1, items[T].value = x[I], items[T].count = 2;
    __syncthreads();
    for (int k = 0; k < 4; k++) own[k] = items[(T + k) % 8];
    if (T < 8) ((Padded*)scratch)[B * 8 + T] = own[n & 3];
    __syncthreads();
    Padded item = ((Padded*)scratch)[B * 8 + T % 8];
    out[I] = item.tag + item.value + item.count;
}

__device__ __noinline__ double weigh(Padded item) { return item.tag * item.value + item.count; }

KERNEL(good_padding_passed_to_a_function) {
    __shared__ Padded items[64];
    items[T].tag = 1, items[T].value = x[I], items[T].count = 2;
    __syncthreads();
    out[I] = weigh(items[T ^ 1]);
}

KERNEL(good_unwritten_words_copied) {
    if (T % 2) scratch[I] = 1;
    __syncthreads();
    ((int*)out)[I] = scratch[I ^ 1];
}

KERNEL(good_garbage_beyond_a_guard) {
    __shared__ float tile[64];
    if (T < 50) tile[T] = x[I];
    __syncthreads();
    float value = tile[T] * 2 + 1;
    __syncthreads();
    tile[T] = value;
    __syncthreads();
    if (T < 49) out[I] = tile[T + 1];
}

KERNEL(good_garbage_shuffled_and_dropped) {
    __shared__ float tile[64];
    if (T % 32 < 20) tile[T] = x[I];
    __syncthreads();
    float value = tile[T];
    for (int step = 1; step < 32; step *= 2) {
        float before = __shfl_up_sync(ALL, value, step);
        if (T % 32 >= step) value += before;
    }
    if (T % 32 < 20) out[I] = value;
}

KERNEL(good_output_scaled_only_if_asked) {
    float beta = n > 1000;
    out[I] = x[I] + (beta != 0 ? beta * out[I] : 0);
}

KERNEL(init_output_scaled_by_zero) { out[I] = x[I] + (n >> 10) * out[I]; }

KERNEL(init_maximum_never_cleared) { atomicMax(scratch, (int)x[I]); }

KERNEL(init_one_byte_of_a_word) {
    if (T % 4 != 3) ((char*)scratch)[I] = 1;
    __syncthreads();
    out[I] = scratch[I / 4];
}

KERNEL(init_table_never_cleared) { out[I] = atomicCAS(&scratch[(int)x[I]], -1, I) == -1; }

KERNEL(init_list_never_cleared) { zeros[I] = atomicExch(&scratch[(int)x[I]], I); }

KERNEL(good_bits_set_and_cleared) {
    x[I] > 4 ? atomicOr(&scratch[I / 32], 1 << T % 32) : atomicAnd(&scratch[I / 32], ~(1 << T % 32));
    __syncthreads();
    out[I] = __popc(scratch[I / 32]);
}

template <bool second> __device__ void copy_in(float* out, int* scratch) {
    __shared__ int2 tile[64];
    scratch[2 * T] = 1;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8; cp.async.wait_all;"
                 ::"r"((unsigned)__cvta_generic_to_shared(tile + T)), "l"(scratch + 2 * T) : "memory");
    out[I] = second ? tile[T].y : tile[T].x;
}
KERNEL(good_asynchronous_copy) { if (B == 0) copy_in<false>(out, scratch); }
KERNEL(init_asynchronous_copy) { if (B == 0) copy_in<true>(out, scratch); }

KERNEL(init_left_by_an_earlier_block) {
    __shared__ float tile[64];
    if (B == 0) tile[T] = x[T];
    __syncthreads();
    out[I] = tile[T ^ 1] + 1;
}

KERNEL(good_halves) {
    __shared__ __half tile[64];
    if (T < 63) tile[T] = x[I];
    __syncthreads();
    __half2 pair = ((__half2*)tile)[T / 2];
    if (T < 63) out[I] = T % 2 ? __high2float(pair) : __low2float(pair);
}

// Arrays of different widths, each of which the race check follows at its own grain

template <int slip> __device__ void widths(float* out, const float* x, char* bytes) {
    __shared__ char tags[64];
    __shared__ double wide[64];
    __shared__ short small[64];
    tags[T] = wide[T] = small[T] = bytes[I] = x[I];
    __syncwarp();
    out[I] = tags[T ^ (slip == 1 ? 32 : 1)] + wide[T ^ (slip == 2 ? 32 : 2)] + small[T ^ 3];
    out[I] += bytes[I ^ (slip == 3 ? 32 : 1)];
}
KERNEL(good_widths) { widths<0>(out, x, (char*)zeros); }
KERNEL(race_of_shared_bytes) { widths<1>(out, x, (char*)zeros); }
KERNEL(race_of_shared_doubles) { widths<2>(out, x, (char*)zeros); }
KERNEL(race_of_global_bytes) { widths<3>(out, x, (char*)zeros); }

// Barriers that a fast thread can reach again while a slow one is still leaving

template <bool twice> __device__ void sweeps(float* out, const float* x, int n) {
    __shared__ float tile[64];
    __shared__ unsigned long long barrier;
    unsigned place = __cvta_generic_to_shared(&barrier), phase = 0;
    auto meet = [&] {
        asm volatile(
            "{ .reg .pred p; mbarrier.arrive.shared.b64 _, [%0];"
            "  again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
            ::"r"(place), "r"(phase++ & 1) : "memory");
    };
    if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" ::"r"(place) : "memory");
    __syncthreads();
    float value = x[I];
    for (int step = 0; step < n / 64; step++) {
        tile[T] = value;
        meet();
        value += tile[T ^ 32];
        if (twice) meet();
    }
    out[I] = value;
}
KERNEL(good_mbarrier_in_a_loop) { sweeps<true>(out, x, n); }
KERNEL(race_mbarrier_in_a_loop) { sweeps<false>(out, x, n); }

// Whole warps at different barrier instructions, which then run different code side by side

// The comments in the barriers keep the compiler from merging them.
#define MEET(name) asm volatile("bar.sync 0; // " name ::: "memory")

template <int writer, bool late> __device__ void hand_over(float* out, const float* x) {
    __shared__ float tile[32];
    if (T / 32 == writer) {
        tile[T % 32] = x[I];
        MEET("writer");
        if (late) tile[T % 32] = -1;
    } else {
        MEET("reader");
        out[I] = tile[T % 32];
    }
}
KERNEL(good_first_warp_hands_over) { hand_over<0, false>(out, x); }
KERNEL(good_second_warp_hands_over) { hand_over<1, false>(out, x); }
KERNEL(race_first_warp_writes_again) { hand_over<0, true>(out, x); }
KERNEL(race_second_warp_writes_again) { hand_over<1, true>(out, x); }

// Each warp has two barriers in its loop, and the reader comes between the right or the wrong two.
template <int writer, bool in_step> __device__ void take_turns(float* out, const float* x, int n) {
    __shared__ float tile[32];
    if (T < 32) tile[T] = 0;
    __syncthreads();
    if (T / 32 == writer) {
        #pragma unroll 1
        for (int step = 0; step < n / 64; step++) {
            MEET("empty");
            tile[T % 32] = x[I] + step;
            MEET("full");
        }
        return;
    }
    #pragma unroll 1
    for (int step = 0; step < n / 64; step++) {
        MEET("before");
        if (!in_step) out[I] = tile[T % 32];
        MEET("after");
        if (in_step) out[I] = tile[T % 32];
    }
}
KERNEL(good_first_warp_takes_turns) { take_turns<0, true>(out, x, n); }
KERNEL(good_second_warp_takes_turns) { take_turns<1, true>(out, x, n); }
KERNEL(race_first_warp_takes_turns) { take_turns<0, false>(out, x, n); }
KERNEL(race_second_warp_takes_turns) { take_turns<1, false>(out, x, n); }

// A thread's exit orders it only before a barrier that would have waited for it.
template <int writer, int threads> __device__ void exit_then_barrier(float* out, const float* x) {
    __shared__ float tile[32];
    if (T / 32 == writer) {
        tile[T % 32] = x[I];
        return;
    }
    asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory");
    out[I] = tile[T % 32];
}
KERNEL(good_exit_before_a_barrier_of_the_block) { exit_then_barrier<0, 64>(out, x); }
KERNEL(race_first_warp_exits_beside_a_barrier) { exit_then_barrier<0, 32>(out, x); }
KERNEL(race_second_warp_exits_beside_a_barrier) { exit_then_barrier<1, 32>(out, x); }

template <unsigned mask> __device__ void exit_then_syncwarp(float* out, const float* x) {
    __shared__ float tile[64];
    if (T % 32 >= 16) {
        tile[T] = x[I];
        return;
    }
    __syncwarp(mask);
    out[I] = tile[T + 16];
}
KERNEL(good_exit_inside_the_mask) { exit_then_syncwarp<ALL>(out, x); }
KERNEL(race_exit_outside_the_mask) { exit_then_syncwarp<0xFFFF>(out, x); }

template <bool early> __device__ void arrive_and_exit(float* out, const float* x) {
    __shared__ float tile[32];
    if (T < 32) {
        if (early) asm volatile("bar.arrive 1, 64;" ::: "memory");
        tile[T] = x[I];
        if (!early) asm volatile("bar.arrive 1, 64;" ::: "memory");
        return;
    }
    for (int k = 0; k < 3; k++) __syncwarp();
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[I] = tile[T - 32];
}
KERNEL(good_producer_arrives_and_exits) { arrive_and_exit<false>(out, x); }
KERNEL(race_producer_arrives_too_early) { arrive_and_exit<true>(out, x); }

// One warp has an extra barrier, and is a phase behind the other from then on.
template <int late> __device__ void out_of_step(float* out, const float* x) {
    __shared__ float tile[64];
    tile[T] = 0;
    if (T / 32 == late) MEET("extra");
    MEET("first");
    tile[T] = x[I];
    MEET("second");
    out[I] = tile[T ^ 32];
}
KERNEL(race_first_warp_falls_behind) { out_of_step<0>(out, x); }
KERNEL(race_second_warp_falls_behind) { out_of_step<1>(out, x); }
