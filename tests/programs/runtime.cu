// Uses of CUDA's runtime. Each argument names a case to run.
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

__constant__ int steps[2];
__device__ int total = 5;
__managed__ int both = 7;

namespace ops {
template <class T>
__global__ void add(T* values, T amount) {
  values[threadIdx.x] += amount;  // the faulting line
}
}  // namespace ops

static __global__ void use_variables() {
  total += steps[0] * steps[1];
  both += total;
}

__global__ void greet(int number) { printf("device %d\n", number); }

__global__ void write_one_place(int* place) { *place = threadIdx.x; }

__global__ void count_past(int* count) { atomicAdd(count + 1, 1); }  // the atomic line

__global__ void count_down(cudaGraphConditionalHandle again, int* counts) {
  counts[1] += 2;
  cudaGraphSetConditional(again, --counts[0] > 0);
}

// Adds `levels` to the value through nested launches, and then 100 through a tail launch.
__global__ void descend(int* value, int levels, int reads_early) {
  if (!levels) return;
  ops::add<<<1, 1>>>(value, 1);
  descend<<<1, 1>>>(value, levels - 1, 0);
  if (levels == 1) ops::add<<<1, 1, 0, cudaStreamTailLaunch>>>(value, 100);
  if (reads_early) total = *value;
}

static int* zeros(int count) {
  int* values;
  OK(cudaMalloc(&values, count * sizeof(int)));  // the allocating line
  OK(cudaMemset(values, 0, count * sizeof(int)));
  return values;
}

static int first(const int* values) {
  int value;
  OK(cudaMemcpy(&value, values, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

static void memory() {
  int *managed, *pinned, *pooled, own[4] = {1, 2, 3, 4};
  OK(cudaMallocManaged(&managed, 16));
  OK(cudaMallocHost(&pinned, 16));
  OK(cudaHostRegister(own, sizeof own, 0));
  OK(cudaMallocAsync(&pooled, 16, 0));
  int* all[] = {managed, pinned, pooled};
  for (int* each : all) OK(cudaMemcpy(each, own, 16, cudaMemcpyDefault));
  for (int* each : all) ops::add<<<1, 4>>>(each, 10);
  ops::add<<<1, 4>>>(own, 10);
  EXPECT(first(pooled) == 11 && managed[1] == 12 && pinned[2] == 13 && own[3] == 14);
  cudaPointerAttributes about;
  OK(cudaPointerGetAttributes(&about, managed + 1));
  EXPECT(about.type == cudaMemoryTypeManaged && about.hostPointer == managed + 1);
  OK(cudaHostUnregister(own) || cudaFree(managed) || cudaFreeHost(pinned));
  OK(cudaFreeAsync(pooled, 0));

  char whole[2][3][4], part[2] = {};
  for (int i = 0; i < 24; i++) ((char*)whole)[i] = i;
  cudaMemcpy3DParms box = {};
  box.extent = make_cudaExtent(4, 3, 2);
  OK(cudaMalloc3D(&box.dstPtr, box.extent));
  box.srcPtr = make_cudaPitchedPtr(whole, 4, 4, 3);
  box.kind = cudaMemcpyHostToDevice;
  OK(cudaMemcpy3D(&box));
  char* corner = (char*)box.dstPtr.ptr + 4 * box.dstPtr.pitch + 2;
  OK(cudaMemcpy2D(part, 1, corner, box.dstPtr.pitch, 1, 2, cudaMemcpyDeviceToHost));
  EXPECT(part[0] == whole[1][1][2] && part[1] == whole[1][2][2]);
  OK(cudaFree(box.dstPtr.ptr));
}

static void variables() {
  int given[] = {2, 3}, result;
  EXPECT(both++ == 7);
  OK(cudaMemcpyToSymbol(steps, given, sizeof given));
  use_variables<<<1, 1>>>();
  OK(cudaMemcpyFromSymbol(&result, total, sizeof result));
  EXPECT(result == 11 && both == 19);
  OK(cudaMemcpyFromSymbol(&result, both, sizeof result));
  EXPECT(result == 19);
  EXPECT(cudaMemcpyToSymbol(steps, given, 8, 4) == cudaErrorInvalidValue);
  EXPECT(cudaMemcpyToSymbol(given, given, 4) == cudaErrorInvalidSymbol);
  OK(cudaDeviceReset());
  OK(cudaMemcpyFromSymbol(&result, total, sizeof result));
  EXPECT(result == 5);
}

static void* add_on_a_thread(void* values) {
  OK(cudaPeekAtLastError());
  for (int i = 0; i < 10; i++) ops::add<<<1, 1, 0, cudaStreamPerThread>>>((int*)values, 1);
  OK(cudaStreamSynchronize(cudaStreamPerThread));
  EXPECT(cudaSetDevice(99) == cudaErrorInvalidDevice);
  EXPECT(cudaGetLastError() == cudaErrorInvalidDevice);
  return nullptr;
}

static void errors_and_threads() {
  int* values = zeros(4);
  ops::add<<<1, 2000>>>(values, 1);  // the refused line
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) pthread_create(threads + i, nullptr, add_on_a_thread, values + i);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], nullptr);
  for (int i = 0; i < 4; i++) EXPECT(first(values + i) == 10);
  EXPECT(cudaPeekAtLastError() == cudaErrorInvalidConfiguration);
  EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidConfiguration"));
  EXPECT(!strcmp(cudaGetErrorString(cudaGetLastError()), "no error"));
  void (*volatile plain)(int*) = write_one_place;
  plain(values);
  EXPECT(cudaGetLastError() == cudaErrorMissingConfiguration);
}

static void attributes() {
  cudaDeviceProp device;
  OK(cudaGetDeviceProperties(&device, 0));
  EXPECT(device.warpSize == 32 && device.maxThreadsDim[2] == 64 && strstr(device.name, "lanewise"));
  cudaFuncAttributes kernel;
  OK(cudaFuncGetAttributes(&kernel, ops::add<int>));
  EXPECT(kernel.ptxVersion == 80 && kernel.maxThreadsPerBlock == 1024);
  int blocks, *values = zeros(1);
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, ops::add<int>, 256, 0));
  EXPECT(blocks == device.maxThreadsPerMultiProcessor / 256);
  cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  cudaLaunchConfig_t config = {1, 1, 64 << 10, 0, &together, 1};
  EXPECT(cudaLaunchKernelEx(&config, ops::add<int>, values, 2) == cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(ops::add<int>, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10));
  OK(cudaLaunchKernelEx(&config, ops::add<int>, values, 2));
  config.gridDim = 100000;
  EXPECT(cudaLaunchKernelEx(&config, ops::add<int>, values, 2) == cudaErrorCooperativeLaunchTooLarge);
  EXPECT(first(values) == 2);
}

static void graphs() {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  int *values = zeros(2), *scratch, calls = 0;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  ops::add<<<1, 1, 0, stream>>>(values, 1);
  OK(cudaMallocAsync(&scratch, 4, stream));
  OK(cudaMemcpyAsync(scratch, values, 4, cudaMemcpyDefault, stream));
  OK(cudaLaunchHostFunc(stream, [](void* calls) { ++*(int*)calls; }, &calls));
  OK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&runnable, graph));
  OK(cudaGraphLaunch(runnable, stream) || cudaFree(scratch));

  cudaGraphNode_t root;
  size_t count = 1;
  cudaKernelNodeParams launch;
  OK(cudaGraphGetRootNodes(graph, &root, &count) || cudaGraphKernelNodeGetParams(root, &launch));
  EXPECT(launch.func == ops::add<int> && *(int*)launch.kernelParams[1] == 1);
  *(int*)launch.kernelParams[1] = 20;
  OK(cudaGraphExecKernelNodeSetParams(runnable, root, &launch) || cudaGraphLaunch(runnable, stream));
  OK(cudaGraphDestroy(graph) || cudaStreamSynchronize(stream) || cudaGraphExecDestroy(runnable));
  EXPECT(first(scratch) == 21 && calls == 2);

  cudaGraphNodeParams loop = {cudaGraphNodeTypeConditional};
  loop.conditional.type = cudaGraphCondTypeWhile;
  loop.conditional.size = 1;
  OK(cudaGraphCreate(&graph, 0));
  OK(cudaGraphConditionalHandleCreate(&loop.conditional.handle, graph, 1, cudaGraphCondAssignDefault));
  OK(cudaGraphAddNode(&root, graph, nullptr, nullptr, 0, &loop));
  cudaGraph_t body = loop.conditional.phGraph_out[0];
  OK(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
  count_down<<<1, 1, 0, stream>>>(loop.conditional.handle, values);
  OK(cudaStreamEndCapture(stream, nullptr) || cudaGraphInstantiate(&runnable, graph));
  OK(cudaGraphLaunch(runnable, stream) || cudaGraphLaunch(runnable, stream));
  EXPECT(first(values + 1) == 2 * 21 + 2);
}

static void printing() {
  greet<<<1, 1>>>(1);
  usleep(50000);
  printf("host 1\n");
  cudaDeviceSynchronize();
  printf("host 2\n");
  greet<<<1, 1>>>(2);
}

// A child may use CUDA only if its parent has not yet.
static void forking() {
  int status, count;
  if (!fork()) exit(cudaGetDeviceCount(&count));
  EXPECT(wait(&status) > 0 && status == 0);
  OK(cudaGetDeviceCount(&count));
  if (!fork()) exit(cudaGetDeviceCount(&count));
  EXPECT(wait(&status) > 0 && WEXITSTATUS(status) == cudaErrorInitializationError);
}

static void overrun() {
  int* values = zeros(4);
  ops::add<<<1, 5>>>(values, 1);  // the launching line
}

__global__ void halve_level(cudaTextureObject_t volume, cudaSurfaceObject_t level) {
  surf3Dwrite(tex3DLod<float>(volume, 0.5f, 0.5f, 0.5f, 0), level, 0, 0, 0);
}

static void textures() {
  cudaChannelFormatDesc channels = cudaCreateChannelDesc<float>(), found;
  cudaMipmappedArray_t mipmap;
  cudaArray_t levels[2];
  cudaExtent extent = make_cudaExtent(2, 2, 2);
  OK(cudaMallocMipmappedArray(&mipmap, &channels, extent, 2, cudaArraySurfaceLoadStore));
  for (int i = 0; i < 2; i++) OK(cudaGetMipmappedArrayLevel(&levels[i], mipmap, i));
  float texels[8] = {1, 2, 3, 4, 5, 6, 7, 8}, mean;
  cudaMemcpy3DParms copy = {};
  copy.srcPtr = make_cudaPitchedPtr(texels, 8, 2, 2);
  copy.dstArray = levels[0], copy.extent = extent, copy.kind = cudaMemcpyHostToDevice;
  OK(cudaMemcpy3D(&copy));
  OK(cudaArrayGetInfo(&found, &extent, nullptr, levels[1]));
  EXPECT(found.x == 32 && found.f == cudaChannelFormatKindFloat && extent.depth == 1);

  cudaResourceDesc whole = {cudaResourceTypeMipmappedArray}, last = {cudaResourceTypeArray};
  whole.res.mipmap.mipmap = mipmap, last.res.array.array = levels[1];
  cudaTextureDesc sampling = {};
  sampling.filterMode = cudaFilterModeLinear, sampling.normalizedCoords = 1;
  cudaTextureObject_t volume;
  cudaSurfaceObject_t level;
  OK(cudaCreateTextureObject(&volume, &whole, &sampling, nullptr));
  OK(cudaCreateSurfaceObject(&level, &last));
  halve_level<<<1, 1>>>(volume, level);
  OK(cudaMemcpy2DFromArray(&mean, 4, levels[1], 0, 0, 4, 1, cudaMemcpyDeviceToHost));
  EXPECT(mean == 4.5f);
  OK(cudaGetTextureObjectResourceDesc(&last, volume));
  EXPECT(last.res.mipmap.mipmap == mipmap);
  OK(cudaDestroyTextureObject(volume));
  OK(cudaDestroySurfaceObject(level));
  OK(cudaFreeMipmappedArray(mipmap));

  channels = cudaCreateChannelDesc(8, 8, 8, 0, cudaChannelFormatKindUnsigned);
  EXPECT(cudaMallocArray(levels, &channels, 4) == cudaErrorInvalidChannelDescriptor);
  EXPECT(cudaGetLastError() == cudaErrorInvalidChannelDescriptor);
}

__global__ void spin(volatile int* flag) {
  while (!*flag) {}
}

static void sticky() {
  void* more;
  EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
  EXPECT(cudaGetLastError() == cudaErrorIllegalAddress);
  EXPECT(cudaMalloc(&more, 4) == cudaErrorIllegalAddress);
  exit(0);
}

static struct Late {
  int* values;
  ~Late() {
    if (!values) return;
    ops::add<<<1, 1>>>(values, 6);
    printf("destructor %d\n", first(values));
    OK(cudaFree(values));
  }
} late;

static void children(int reads_early) {
  int* value = zeros(1);
  descend<<<1, 1>>>(value, 3, reads_early);
  if (!reads_early) EXPECT(first(value) == 103);
}

int main(int count, char** names) {
  for (int i = 1; i < count; i++) {
#define CASE(name, code) if (!strcmp(names[i], #name)) code
    CASE(memory, memory());
    CASE(variables, variables());
    CASE(errors_and_threads, errors_and_threads());
    CASE(attributes, attributes());
    CASE(graphs, graphs());
    CASE(textures, textures());
    CASE(children, children(0));
    CASE(race_with_child, children(1));
    CASE(printing, printing());
    CASE(forking, forking());
    CASE(overrun, overrun());
    CASE(sticky, sticky());
    CASE(destructor, late.values = zeros(1));
    CASE(leak, zeros(3));
    CASE(race, (write_one_place<<<1, 64>>>(zeros(1))));
    CASE(atomic, (count_past<<<1, 1>>>(zeros(1))));
    CASE(unsupported, EXPECT(cudaGraphicsUnregisterResource(0) == cudaErrorNotSupported));
    CASE(interrupt, (zeros(1), raise(SIGINT)));
    CASE(endless, (spin<<<1, 1>>>(zeros(1))));
    CASE(seven, return 7);
  }
}
