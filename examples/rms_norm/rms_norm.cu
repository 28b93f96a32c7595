// RMSNorm over rows of N elements. A block keeps a row in its registers, so each is read once.

// A thread's share of a row, in packs of 16 bytes where N allows.
template <class T, int N, int THREADS>
struct Share {
    static constexpr int WIDTH = N * sizeof(T) % 16 ? 1 : 16 / sizeof(T);
    static constexpr int PACKS = (N + THREADS * WIDTH - 1) / (THREADS * WIDTH);
    static constexpr int SIZE = PACKS * WIDTH;
    struct alignas(WIDTH * sizeof(T)) Pack { T items[WIDTH]; };
    Pack packs[PACKS];

    static int column(int pack) { return (pack * THREADS + threadIdx.x) * WIDTH; }
    static bool exists(int pack) { return N % (THREADS * WIDTH) == 0 || column(pack) < N; }
    T& operator[](int i) { return packs[i / WIDTH].items[i % WIDTH]; }

    void load(const T* row) {
        // A view may start at any element.
        bool is_aligned = reinterpret_cast<size_t>(row) % sizeof(Pack) == 0;
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            if (exists(p) && is_aligned) {
                packs[p] = *reinterpret_cast<const Pack*>(row + column(p));
            } else {
#pragma unroll
                for (int i = 0; i < WIDTH; i++)
                    packs[p].items[i] = exists(p) ? row[column(p) + i] : T(0.f);
            }
        }
    }

    void store(T* row) const {
#pragma unroll
        for (int p = 0; p < PACKS; p++)
            if (exists(p)) *reinterpret_cast<Pack*>(row + column(p)) = packs[p];
    }
};

inline float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Calls in a row must alternate `turn`, which saves each a second barrier.
template <int THREADS>
float block_sum(float value, int turn = 0) {
    __shared__ float sums[2][THREADS / 32];
    int lane = threadIdx.x % 32;
    value = warp_sum(value);
    if (lane == 0) sums[turn][threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane < THREADS / 32 ? sums[turn][lane] : 0.f);
}

template <class T, int N, int THREADS>
__global__ void __launch_bounds__(THREADS)
forward(T* __restrict__ y, float* __restrict__ rstd, const T* __restrict__ x,
        const T* __restrict__ weight, float eps) {
    Share<T, N, THREADS> xs, ws;
    size_t start = size_t(blockIdx.x) * N;
    xs.load(x + start);
    ws.load(weight);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < xs.SIZE; i++) squares += float(xs[i]) * float(xs[i]);
    float scale = rsqrtf(block_sum<THREADS>(squares) / N + eps);
#pragma unroll
    for (int i = 0; i < xs.SIZE; i++) xs[i] = T(float(xs[i]) * scale * float(ws[i]));
    xs.store(y + start);
    if (threadIdx.x == 0) rstd[blockIdx.x] = scale;
}

// Each block takes every gridDim.x-th row, and leaves its part of the weight's gradient in `parts`.
template <class T, int N, int THREADS>
__global__ void __launch_bounds__(THREADS)
backward(T* __restrict__ dx, float* __restrict__ parts, const T* __restrict__ dy,
         const T* __restrict__ x, const T* __restrict__ weight, const float* __restrict__ rstd,
         int rows) {
    using Row = Share<T, N, THREADS>;
    Row xs, dys, ws;
    float dws[Row::SIZE] = {};
    ws.load(weight);
    for (int row = blockIdx.x, turn = 0; row < rows; row += gridDim.x, turn ^= 1) {
        size_t start = size_t(row) * N;
        xs.load(x + start);
        dys.load(dy + start);
        float scale = rstd[row], dot = 0;
#pragma unroll
        for (int i = 0; i < Row::SIZE; i++) {
            float product = float(dys[i]) * float(xs[i]) * scale;
            dws[i] += product;
            dot += product * float(ws[i]);
        }
        float pull = block_sum<THREADS>(dot, turn) / N * scale;
#pragma unroll
        for (int i = 0; i < Row::SIZE; i++)
            xs[i] = T(scale * (float(dys[i]) * float(ws[i]) - float(xs[i]) * pull));
        xs.store(dx + start);
    }
    float* part = parts + size_t(blockIdx.x) * N;
#pragma unroll
    for (int i = 0; i < Row::SIZE; i++)
        if (int p = i / Row::WIDTH; Row::exists(p)) part[Row::column(p) + i % Row::WIDTH] = dws[i];
}
