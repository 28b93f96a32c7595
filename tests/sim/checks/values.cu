// Each kernel is right when `bug` is 0. When it is 1, the check that the name starts with finds a
// fault at the marked line. Kernels named good_* are right either way. Each runs as one block of 32
// threads. `x` holds 0 to 255, and nothing has written `out` or `scratch`.
#include <cuda_fp16.h>

#define KERNEL(name) extern "C" __global__ void name(int* out, const int* x, int* scratch, int bug)
#define T ((int)threadIdx.x)
#define ALL 0xFFFFFFFFu

// init: local memory and calls

struct Padded { char tag; int count; short rest; };

__device__ __noinline__ void fill(int* items, int count) {
    for (int k = 0; k < count; k++) items[k] = k;
}

KERNEL(init_local_array_filled_by_a_callee) {
    int items[8];
    fill(items, 8 - bug);
    out[T] = items[x[T] % 8];  // fault
}

__device__ __noinline__ int second_if(int first, int second, bool wanted) {
    return wanted ? second + 1 : first;
}

KERNEL(init_argument_and_result) {
    out[T] = second_if(x[T], scratch[T], bug);  // fault
}

__device__ __noinline__ Padded pick(const Padded* items, int which) {
    return items[which];  // fault
}

KERNEL(init_struct_with_padding_returned) {
    Padded items[3];
    for (int k = 0; k < x[3]; k++) {
        items[k].tag = items[k].rest = k;
        if (k >= bug) items[k].count = k;
    }
    Padded item = pick(items, T % 3);
    ((Padded*)scratch)[T] = item;
    out[T] = item.tag + item.count + item.rest;
}

__device__ __noinline__ int descend(const int* x, int depth, int skipped) {
    int own[2];
    if (depth != skipped) own[x[1]] = depth;
    int mine = own[x[2] - 1];  // fault
    return depth ? descend(x, depth - 1, skipped) ^ mine : mine;
}

// The second descent finds the frames that the first has filled.
KERNEL(init_frame_of_an_earlier_call) {
    out[T] = descend(x, 3, -1) + descend(x, 3, bug ? 2 : -1);
}

KERNEL(init_alloca) {
    int* items = (int*)alloca(4 * x[8]);
    for (int k = bug; k < x[8]; k++) items[k] = k;
    out[T] = items[T % 8] + 1;  // fault
}

KERNEL(init_printed) {
    if (!bug) scratch[T] = 1;
    if (T == 0) printf("%.0d", scratch[x[0]] - 1);  // fault
}

// init: variables

KERNEL(init_place_of_a_maximum_never_set) {
    int best = bug * 1000, at;
#pragma unroll 1
    for (int k = 0; k < x[9]; k++)
        if (x[k] > best) best = x[k], at = k;  // fault
    if (T == 0) out[at] = 1;
}

KERNEL(init_variable_set_by_some_lanes) {
    int value;
    if (T < x[20]) value = x[x[T]];
    int other = __shfl_xor_sync(ALL, value, 16);  // fault
    if (T < 4 + bug) out[T] = other + 1;
}

// init: shuffles

KERNEL(init_lane_outside_the_mask) {
    int other = __shfl_sync(T < 16 ? 0xFFFF : 0xFFFF0000, x[T], T ^ (bug ? 16 : 8));  // fault
    out[T] = other;
}

KERNEL(init_half_of_a_shuffled_word) {
    ((short*)scratch)[2 * T] = T;
    __syncwarp();
    int word = __shfl_xor_sync(ALL, scratch[T], 1);  // fault
    out[T] = (short)(word >> 16 * bug) + 1;
}

// init: parts of words

KERNEL(init_byte_picked_from_a_word) {
    __shared__ unsigned words[32];
    for (int k = 0; k < 3; k++) ((char*)&words[T])[k] = k;
    __syncwarp();
    out[T] = (words[T ^ 1] >> 8 * (2 + bug) & 255) * 3;  // fault
}

KERNEL(init_mask_built_with_or) {
    __shared__ unsigned masks[32];
    if (!bug) masks[T] = 0;
    __syncwarp();
    masks[T] |= 1 << T % 4;  // fault
    __syncwarp();
    out[T] = masks[T ^ 1];
}

KERNEL(init_shared_mask_built_atomically) {
    __shared__ unsigned mask;
    if (T == 0 && !bug) mask = 0;
    __syncwarp();
    if (T < 16) atomicOr(&mask, 1 << T);  // fault
    __syncwarp();
    out[T] = mask;
}

KERNEL(init_bit_that_no_atomic_set) {
    if (T % 2) atomicOr(scratch, 1 << T);
    else if (T) atomicAnd(scratch, ~(1 << T));
    __syncwarp();
    if (*scratch >> (bug ? T : T | 1) & 1) out[T] = 1;  // fault
}

KERNEL(init_old_bits_of_an_atomic) {
    if (T == 0 && !bug) *scratch = 0;
    __syncwarp();
    if (atomicOr(scratch, 1 << T) & 1 << T) out[T] = 1;  // fault
}

struct Fields { unsigned low : 3, flag : 1, middle : 9, unused : 19; };

KERNEL(init_bit_field_never_set) {
    Fields* fields = (Fields*)scratch;
    fields[T].low = x[T];
    __syncwarp();
    fields[T ^ 1].flag = 1;
    __syncwarp();
    if (!bug) fields[T].middle = 0;
    __syncwarp();
    Fields own = fields[T ^ 2];  // fault
    out[T] = own.low + own.flag + (own.middle > 3);
}

KERNEL(init_bytes_permuted) {
    ((short*)scratch)[2 * T] = T;
    __syncwarp();
    out[T] = __byte_perm(scratch[T], x[T], bug ? 0x5420 : 0x5401) * 3;  // fault
}

KERNEL(init_bits_through_lop3) {
    int result, garbage = scratch[T];  // fault
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(garbage), "r"(bug), "r"(x[T] * 2));
    out[T] = result + 1;
}

KERNEL(good_comparisons_that_written_bits_settle) {
    ((unsigned char*)scratch)[4 * T + 3] = 1 + T;
    __syncwarp();
    int word = scratch[T ^ 1];
    if (word != 0) out[T] = 1;
    __syncwarp();
    if (word > x[200]) out[T] = 2;
}

KERNEL(good_byte_swapped_into_a_partly_written_word) {
    __shared__ unsigned word;
    if (T == 0) *(char*)&word = 0;
    __syncwarp();
    unsigned seen = *(volatile unsigned*)&word, assumed;
    do {
        assumed = seen;
        seen = atomicCAS(&word, assumed, assumed & ~255u | assumed + 1 & 255);
    } while (seen != assumed);
}

// memory

KERNEL(memory_past_a_local_array) {
    int first[8], second[8];
    for (int k = 0; k < x[8]; k++) first[k] = second[k] = k;
    out[T] = first[x[7] + bug] + second[T % 8];  // fault
}

KERNEL(memory_into_the_padding_of_a_local_array) {
    int first[5], second[8];
    for (int k = 0; k < 5; k++) first[k] = x[k];
    for (int k = 0; k < 8; k++) second[k] = x[k + 5];
    first[x[4] + bug] = T;  // fault
    out[T] = first[T % 5];
    out[T + 32] = second[x[T] % 8];
}

KERNEL(memory_past_the_only_local_array) {
    int counts[10] = {};
    counts[x[9] + bug]++;  // fault
    out[T] = counts[T % 10];
}

KERNEL(memory_past_local_bytes) {
    char digits[10];
    int powers[4];
    for (int k = 0; k < x[4]; k++) powers[k] = k;
    for (int k = 0; k < x[10] + bug; k++) digits[k] = k;  // fault
    out[T] = digits[T % 10] + powers[T % 4];
}

struct Stack { int size, items[8]; };

KERNEL(good_local_arrays_of_like_sizes) {
    int five[5], six[6], eight[8], rows[2][7];
    Stack stack = {};
    for (int k = 0; k < 8; k++) five[k % 5] = six[k % 6] = eight[k] = rows[k & 1][k % 7] = x[k];
    stack.items[x[7]] = rows[0][x[6]] = rows[1][x[6]] = T;
    out[T] = five[x[4]] + six[x[5]] + eight[x[7]] + stack.items[T % 8] + rows[1][x[6]];
}

KERNEL(memory_before_a_local_array) {
    char first[5], second[3];
    for (int k = 0; k < x[3]; k++) first[k] = second[k] = k;
    out[T] = first[T % 3] + second[x[0] - bug];  // fault
}

__device__ __noinline__ void clear(char* bytes, int count) {
    for (int k = 0; k < count; k++) bytes[k] = 0;  // fault
}

KERNEL(memory_local_array_overrun_by_a_callee) {
    char first[3], second[5], third[7];
    clear(first, 3);
    clear(second, 5 + bug);
    clear(third, 7);
    out[T] = first[T % 3] + second[T % 5] + third[T % 7];
}

// overflow

KERNEL(overflow_unsigned_product_lands_in_bounds) {
    unsigned rows = x[bug] << 16, pitch = x[1] << 16;
    asm("" : "+r"(rows), "+r"(pitch));
    out[rows * pitch + T] = 1;  // fault
}

KERNEL(overflow_signed_sum_turns_negative) {
    scratch[T] = bug * 0x60000000;
    __syncwarp();
    out[scratch[0] + scratch[1] + T] = 1;  // fault
}

__device__ __noinline__ int place_of(int row, int pitch, int column) { return row * pitch + column; }

KERNEL(overflow_returned_by_a_function) {
    out[T] = x[place_of(bug << 16, x[1] << 16, T)];  // fault
}

__device__ __noinline__ int item_at(const int* items, int index) {
    return items[index];  // fault
}

KERNEL(overflow_passed_to_a_function) { out[T] = item_at(x, x[bug] * x[128] * (x[128] << 18) + T); }

__device__ __noinline__ int first_of(const int* items) { return *items; }

KERNEL(overflow_in_a_pointer_that_is_passed) {
    out[T] = first_of(x + (x[bug] * x[128] * (x[128] << 18) + T));  // fault
}

KERNEL(overflow_in_an_index_of_vectors) {
    out[T] = ((const int4*)x)[(x[bug] * x[128] * (x[128] << 18) + T) / 4].y;  // fault
}

KERNEL(overflow_that_is_clamped) {
    out[T] = x[min(x[bug] * x[128] * (x[128] << 18) + T, x[255])];  // fault
}

KERNEL(overflow_from_another_lane) {
    int row = x[bug * (T == 5)] * x[128] * (x[128] << 18);  // fault
    out[T] = x[__shfl_sync(ALL, row, 5) + T];
}

__device__ __noinline__ unsigned scrambled(unsigned seed, unsigned by) { return seed * by + 12345; }

KERNEL(good_hashes_that_travel) {
    unsigned h = scrambled(x[T] + 77777, x[201] * 20000003), n = x[100];
    int other = __shfl_xor_sync(ALL, h, 1) * x[77];
    out[T] = x[h % n] + x[(h >> 1) % n] + x[other % 4 + 4] + other / 4 + item_at(x, h >> 24)
           + x[min(h, n)] + x[min(T - 1u, n)] + x[max(T - x[1], 0)];
}

KERNEL(overflow_before_the_cast) {
    int row = x[bug] * 131072, pitch = x[128] * 256;
    asm("" : "+r"(row), "+r"(pitch));
    const int* line = x + (size_t)(row * pitch);  // fault
    for (int k = 0; k < x[3]; k++) out[T] = line[k];
}

KERNEL(overflow_product_kept_in_an_int) {
    long long cells = (long long)x[bug * 64] * (x[1] << 26);
    ((long long*)scratch)[T] = cells;
    out[(int)cells + T] = 1;  // fault
}

KERNEL(good_wrap_that_no_thread_uses) {
    unsigned far = x[T] * 0x40000000u + T;
    out[T] = T == 0 ? x[far] : 0;
}

KERNEL(good_hashes_and_generators) {
    unsigned state = x[T] * 747796405u + 2891336453u, size = x[251], sum = 0;
    for (int k = 0; k < x[9]; k++) {
        state = state * 1664525u + 1013904223u;
        unsigned hash = (x[T] + k) * 40503u * x[201] * 65599u;
        sum += x[state % size] + x[state % 251] + x[state >> 24] + x[(hash + k) & 255];
        sum += x[hash % 100 + k] + x[__umulhi(hash, size)] + x[(unsigned long long)state * size >> 32];
        sum += x[(size_t)hash % (size_t)size] + x[(unsigned long long)hash * state % 241];
        sum += x[(int)hash % 7 + 7] + x[hash - hash / size * size] + x[(unsigned char)state];
    }
    out[T] = sum;
}

KERNEL(good_compiler_tricks) {
    const int* middle = x + 128;
    unsigned i = T, back = -x[3];
    int sum = middle[-T] + middle[T * -3 + 1] + x[i + 5 + back] + x[~T + 40];
    if (T - 3u < 20u) sum += x[T - 3u];
    sum += x[(x[1] - 1) * 65536 + T] + x[(1 - x[1]) << 20 | T] + x[(x[T] - T) * -1048576 + 1];
    sum += x[((const int3*)(x + 3 * x[T]) - (const int3*)x) + 1];
    unsigned head = 0x7FFFFFF0u + x[T], tail = 0x7FFFFFF0u + x[T / 2];
    asm("" : "+r"(head), "+r"(tail));
    out[T] = sum + x[head - tail] + x[(T - 40) / 7 + 10];
}
