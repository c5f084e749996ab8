// Stands in for the CUDA runtime and driver. Device memory is host memory, and streams do their work at once.
//
// Each function returns an error code. One that is missing here reaches the real runtime, which fails.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <atomic>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "device.h"
#include "machine.h"

State mock_state;

namespace {

struct Device {
  int arch, sms, shared;
};

// MOCK_GPU_DEVICES holds the three numbers of each.
const std::vector<Device>& devices() {
  static const std::vector<Device> all = [] {
    std::vector<Device> found;
    std::istringstream text(getenv("MOCK_GPU_DEVICES"));
    for (Device device; text >> device.arch >> device.sms >> device.shared;) found.push_back(device);
    return found;
  }();
  return all;
}

using Graph = std::vector<std::function<int()>>;

struct Event {
  bool captured;
  double milliseconds;
};

constexpr size_t memory_bytes = 80ul << 30;
thread_local int current = 0, last_error = 0;
thread_local std::vector<Range> next_tensors;
std::string last_message;
std::mutex tables;
std::map<void*, size_t> allocations;
std::map<void*, Program> programs;
Graph* capture = nullptr;
std::set<void*> captured_streams;
double device_clock = 0;  // a model, in milliseconds: only its order of launches means anything

bool is_captured(void* stream) { return capture && captured_streams.count(stream); }

int wait_for(bool captured) {
  mock_state.waits++;
  if (mock_state.asserted) return fail(cudaErrorAssert, "device-side assert triggered");
  return captured ? fail(cudaErrorStreamCaptureUnsupported, "the host waits for a stream that is being captured") : 0;
}

int attribute(int which, int index) {
  const Device& device = devices().at(index);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return device.arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return device.arch % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return device.sms;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return device.shared;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return lanes;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    default: return 1024;
  }
}

int aten_kernel() {
  mock_state.launches++;
  return mock_state.executes ? fail(cudaErrorNotSupported, "the mock GPU has no CPU form of this ATen kernel") : 0;
}

}  // namespace

int fail(int code, const std::string& message) { return last_message = message, last_error = code; }

void* new_handle() {
  static std::atomic<long> count{0x1000};
  return (void*)(count += 16);
}

int submit(void* stream, std::function<int()> work) {
  mock_state.launches++;
  if (is_captured(stream)) return capture->push_back(work), 0;
  return mock_state.executes ? work() : 0;
}

#define SUCCEEDS(name) EXPORT int name() { return 0; }
#define CREATES(name) EXPORT int name(void** handle) { return *handle = new_handle(), 0; }

// ---- For gpu.py ----

EXPORT const char* mock_message() { return last_message.c_str(); }
EXPORT int mock_knows(const char* name) { return operations().count(name); }
EXPORT int mock_submit(void* stream, int (*work)()) { return submit(stream, work); }
EXPORT void mock_allow(const Range* tensors, int count) { next_tensors.assign(tensors, tensors + count); }

// `text` is as assemble.py writes it.
EXPORT void mock_load(void* function, const char* text) {
  std::istringstream in(text);
  auto read_list = [&](auto& list) {
    size_t count;
    in >> count, list.resize(count);
    for (auto& item : list) in >> item;
  };
  Program program;
  in >> program.registers >> program.local_bytes;
  read_list(program.parameter_bytes), read_list(program.constants);
  for (std::string name; in >> name;) {
    Instruction& next = program.code.emplace_back(Instruction{operations().at(name)});
    in >> next.guard >> next.negated >> next.float_mode >> next.line >> next.immediate;
    read_list(next.operands);
  }
  std::lock_guard lock(tables);
  programs[function] = std::move(program);
}

// ---- Devices and errors ----

EXPORT int cudaGetDeviceCount(int* count) { return *count = devices().size(), 0; }
EXPORT int cudaGetDevice(int* device) { return *device = current, 0; }
EXPORT int cudaSetDevice(int device) { return current = device, 0; }
EXPORT int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
EXPORT int cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
EXPORT int cudaDeviceGetAttribute(int* value, int which, int device) { return *value = attribute(which, device), 0; }
EXPORT int cudaDeviceCanAccessPeer(int* can) { return *can = 0; }
EXPORT int cudaPeekAtLastError() { return last_error; }
EXPORT int cudaGetLastError() { return std::exchange(last_error, 0); }
EXPORT const char* cudaGetErrorString() { return mock_message(); }

EXPORT int cudaGetDeviceProperties(cudaDeviceProp* to, int index) {
  const Device& device = devices().at(index);
  *to = {};
  snprintf(to->name, sizeof to->name, "Mock GPU sm_%d", device.arch);
  to->major = device.arch / 10, to->minor = device.arch % 10, to->multiProcessorCount = device.sms;
  to->totalGlobalMem = memory_bytes, to->l2CacheSize = 50 << 20;
  to->warpSize = lanes, to->maxThreadsPerBlock = 1024, to->maxThreadsPerMultiProcessor = 2048;
  to->maxBlocksPerMultiProcessor = 32, to->regsPerBlock = to->regsPerMultiprocessor = 65536;
  to->sharedMemPerBlock = 48 << 10, to->sharedMemPerBlockOptin = to->sharedMemPerMultiprocessor = device.shared;
  to->maxGridSize[0] = INT32_MAX, to->maxGridSize[1] = to->maxGridSize[2] = 65535;
  to->maxThreadsDim[0] = to->maxThreadsDim[1] = 1024, to->maxThreadsDim[2] = 64;
  return 0;
}

// ---- Memory. Pages that nothing touches cost nothing, so a launch that is not executed may be of any size ----

EXPORT int cudaMalloc(void** pointer, size_t bytes) {
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation, "out of memory");
  std::lock_guard lock(tables);
  return allocations[*pointer] = bytes, 0;
}

EXPORT int cudaFree(void* pointer) {
  std::lock_guard lock(tables);
  if (auto found = allocations.extract(pointer)) munmap(pointer, found.mapped());
  return 0;
}

EXPORT int cudaHostAlloc(void** pointer, size_t bytes) { return cudaMalloc(pointer, bytes); }
EXPORT int cudaFreeHost(void* pointer) { return cudaFree(pointer); }
EXPORT int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = memory_bytes, 0; }
EXPORT int cudaPointerGetAttributes(cudaPointerAttributes* to) { return *to = {}, 0; }

EXPORT int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
  return submit(stream, [=] { return memmove(to, from, bytes), 0; });
}

EXPORT int cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return submit(stream, [=] { return memset(to, value, bytes), 0; });
}

// ---- Streams, events and graphs ----

CREATES(cudaStreamCreateWithPriority) CREATES(cudaStreamCreateWithFlags) CREATES(cudaUserObjectCreate)
SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaGraphRetainUserObject) SUCCEEDS(cudaUserObjectRelease)

EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *greatest = -3, *least = 0; }
EXPORT int cudaStreamSynchronize(void* stream) { return wait_for(is_captured(stream)); }
EXPORT int cudaDeviceSynchronize() { return wait_for(capture); }
EXPORT int cudaEventSynchronize(Event* event) { return wait_for(event->captured); }
EXPORT int cudaEventCreateWithFlags(Event** event) { return *event = new Event{}, 0; }
EXPORT int cudaEventDestroy(Event* event) { return delete event, 0; }
EXPORT int cudaEventRecord(Event* event, void* stream) { return *event = {is_captured(stream), device_clock}, 0; }
EXPORT int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }
EXPORT int cudaEventElapsedTime(float* time, Event* from, Event* to) { return *time = to->milliseconds - from->milliseconds, 0; }

EXPORT int cudaStreamWaitEvent(void* stream, Event* event) {
  if (capture && event->captured) captured_streams.insert(stream);
  return 0;
}

EXPORT int cudaStreamBeginCapture(void* stream) { return capture = new Graph, captured_streams = {stream}, 0; }
EXPORT int cudaStreamIsCapturing(void* stream, int* status) { return *status = is_captured(stream), 0; }

EXPORT int cudaStreamGetCaptureInfo(void* stream, int* status, Graph** id, Graph** graph, void*, void*, size_t* count) {
  if (id) *id = capture;
  if (graph) *graph = capture;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

EXPORT int cudaStreamEndCapture(void*, Graph** graph) {
  *graph = std::exchange(capture, nullptr);
  return mock_state.last_graph = (*graph)->size(), 0;
}

EXPORT int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->size(), 0; }
EXPORT int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return *runnable = graph, 0; }

EXPORT int cudaGraphLaunch(Graph* graph, void* stream) {
  mock_state.replays++;
  return submit(stream, [=] {
    for (auto& node : *graph)
      if (int error = node()) return error;
    return 0;
  });
}

// ---- ATen's own kernels, which are only ever counted ----

CREATES(__cudaGetKernel) SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(cudaFuncSetAttribute)
EXPORT int cudaLaunchKernel() { return aten_kernel(); }
EXPORT int __cudaLaunchKernel() { return aten_kernel(); }
EXPORT int cudaLaunchKernelExC() { return aten_kernel(); }
EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }

EXPORT int cudaFuncGetAttributes(cudaFuncAttributes* to) {
  *to = {};
  to->maxThreadsPerBlock = 1024, to->ptxVersion = to->binaryVersion = devices()[current].arch;
  return 0;
}

EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, u64, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return fail(cudaErrorNotSupported, "the mock GPU lacks a driver function"); };
  if (status) *status = 0;
  return 0;
}

// ---- The driver, as Triton uses it ----

#define DRIVER(name, ...) EXPORT CUresult name(__VA_ARGS__)
constexpr CUresult ok = CUDA_SUCCESS;

DRIVER(cuInit, unsigned) { return ok; }
DRIVER(cuLogsRegisterCallback, CUlogsCallback, void*, CUlogsCallbackHandle*) { return ok; }
DRIVER(cuLogsUnregisterCallback, CUlogsCallbackHandle) { return ok; }
DRIVER(cuDriverGetVersion, int* version) { return *version = CUDA_VERSION, ok; }
DRIVER(cuDeviceGet, CUdevice* device, int index) { return *device = index, ok; }
DRIVER(cuDeviceGetCount, int* count) { return *count = devices().size(), ok; }
DRIVER(cuDeviceGetAttribute, int* value, CUdevice_attribute which, CUdevice device) { return *value = attribute(which, device), ok; }
DRIVER(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice) { return *context = (CUcontext)1, ok; }
DRIVER(cuDevicePrimaryCtxGetState, CUdevice, unsigned* flags, int* active) { return *flags = 0, *active = 1, ok; }
DRIVER(cuCtxGetCurrent, CUcontext* context) { return *context = (CUcontext)1, ok; }
DRIVER(cuCtxSetCurrent, CUcontext) { return ok; }
DRIVER(cuCtxGetDevice, CUdevice* device) { return *device = current, ok; }
DRIVER(cuCtxGetLimit, size_t*, CUlimit) { return ok; }
DRIVER(cuCtxSetLimit, CUlimit, size_t) { return ok; }
DRIVER(cuGetErrorString, CUresult, const char** text) { return last_error = 0, *text = mock_message(), ok; }
DRIVER(cuPointerGetAttribute, void* to, CUpointer_attribute, CUdeviceptr pointer) { return *(CUdeviceptr*)to = pointer, ok; }
DRIVER(cuModuleUnload, CUmodule) { return ok; }
DRIVER(cuModuleGetFunction, CUfunction* function, CUmodule module, const char*) { return *function = (CUfunction)module, ok; }
DRIVER(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int) { return ok; }
DRIVER(cuFuncSetCacheConfig, CUfunction, CUfunc_cache) { return ok; }

// A module belongs to the device that was current, whose index is in its handle's last bits.
DRIVER(cuModuleLoadData, CUmodule* module, const void*) { return *module = CUmodule((u64)new_handle() | current), ok; }

DRIVER(cuFuncGetAttribute, int* value, CUfunction_attribute which, CUfunction) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0, ok;
}

DRIVER(cuLaunchKernelEx, const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const int sms = devices()[current].sms;
  const u64 blocks = u64(config->gridDimX) * config->gridDimY * config->gridDimZ;
  bool cooperative = false;
  for (unsigned i = 0; i < config->numAttrs; i++) cooperative |= config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
  if ((u64)function % 16 != (u64)current) return (CUresult)fail(CUDA_ERROR_INVALID_HANDLE, "the kernel was loaded on another device");
  if (config->gridDimY > 65535 || config->gridDimZ > 65535) return (CUresult)fail(CUDA_ERROR_INVALID_VALUE, "invalid argument");
  if (cooperative && blocks > u64(mock_state.resident ?: sms))
    return (CUresult)fail(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "too many blocks in cooperative launch");
  if (!mock_state.executes) return (CUresult)submit(config->hStream, [] { return 0; });

  std::unique_lock lock(tables);
  Launch launch{&programs.at(function), {config->gridDimX, config->gridDimY, config->gridDimZ}, config->blockDimX,
                config->sharedMemBytes, cooperative && !mock_state.serialised, {}, next_tensors};
  lock.unlock();
  for (int bytes : launch.program->parameter_bytes) memcpy(&launch.parameters.emplace_back(0), *parameters++, bytes);
  return (CUresult)submit(config->hStream, [=] {
    try {
      device_clock += 1e-3 + 1e-6 * execute(launch) * ((blocks + sms - 1) / sms);
      return 0;
    } catch (Assertion&) {
      return mock_state.asserted = 1, 0;
    } catch (Fault& fault) {
      return fail(CUDA_ERROR_LAUNCH_FAILED, "kernel fault: " + fault.what);
    }
  });
}
