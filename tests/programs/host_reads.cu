// Its argument chooses what the host does with results that a kernel has written only in part.
#include <atomic>
#include <cstdio>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

struct Hit { int is_found, where; double score; };

__global__ void search(int* values, Hit* hits, int count) {
    int i = threadIdx.x;
    hits[i].is_found = i < count;
    if (i < count) values[i] = hits[i].where = hits[i].score = i;
    if (count < 0) {
        values[0] = -1;  // the line that never runs
    }
}

// The hooks carry out the host's atomics, too.
int count_on_threads() {
    auto total = std::make_shared<std::atomic<long>>(0);
    std::atomic<unsigned char> bits{0};
    std::vector<std::thread> threads;
    for (int k = 0; k < 4; k++)
        threads.emplace_back([total, k, &bits] {
            for (int turn = 0; turn < 10000; turn++) ++*total;
            bits |= 1 << k;
        });
    for (auto& thread : threads) thread.join();
    long wrong = 1;
    return !total->compare_exchange_strong(wrong, 0) && bits == 15 ? wrong : 0;
}

int main(int, char** arguments) {
    std::string slip = arguments[1];
    int *values, *managed, last;
    Hit *hits, found[8];
    cudaMalloc(&values, 8 * sizeof(int));  // the allocation
    cudaMalloc(&hits, sizeof found);
    cudaMallocManaged(&managed, 8 * sizeof(int));
    search<<<1, 8>>>(values, hits, 5);
    search<<<1, 8>>>(managed, hits, 5);
    std::vector<int> host(8);
    cudaMemcpy(host.data(), values, 8 * sizeof(int), cudaMemcpyDeviceToHost);  // the download
    cudaMemcpy(&last, values + 7, sizeof last, cudaMemcpyDeviceToHost);
    cudaMemcpy(found, hits, sizeof found, cudaMemcpyDeviceToHost);

    std::vector<int> copy = host;
    double total = std::accumulate(host.begin(), host.end() - (slip == "sum" ? 0 : 3), 0.0);  // sum
    for (Hit hit : found) total += hit.is_found ? hit.where + hit.score : 0;
    total += slip == "scalar" ? last : 0;  // scalar
    total += found[slip == "member" ? 7 : 0].score;  // member
    total += managed[slip == "managed" ? 5 : 4];  // managed
    host[7] = -1;
    printf("%g %d\n", total + host[7] + copy[1], count_on_threads());
}
