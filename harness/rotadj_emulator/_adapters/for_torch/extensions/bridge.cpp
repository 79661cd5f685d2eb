// Linked into each extension: what it needs of the libraries that only torch's CUDA build has.
//
// An extension is compiled without inlining, so the inline methods that give a tensor's address are
// weak symbols there, and the strong ones here replace them. `loading.py` has the other side.
#include <ATen/core/TensorBase.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

using namespace c10;
using at::TensorBase;

extern "C" {
int rotadjLend(const void* start, size_t size);
int rotadjRefuse(const char* name);

void rotadj_refuse(const char* symbol) {
    rotadjRefuse(demangle(symbol).c_str());
    TORCH_CHECK(false, "cannot emulate ", demangle(symbol), ", of torch's own CUDA code");
}
}

// The device guard of `backend.cpp` keeps the current device and the streams.
static auto& guard() { return *c10::impl::getDeviceGuardImpl(kCUDA); }
static Device or_current(DeviceIndex device) { return device < 0 ? guard().getDevice() : Device(kCUDA, device); }

// A pointer that C++ has from a view may reach only that view.
extern "C" void rotadj_lend(const TensorBase& tensor) {
    if (!tensor.is_cuda() || !tensor.has_storage() || !tensor.numel()) return;
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); axis++)
        last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
    rotadjLend(tensor.unsafeGetTensorImpl()->data(), (last + 1) * tensor.itemsize());
}

#define REPLACING(symbol, ...) \
    __VA_ARGS__ __asm__(symbol); \
    __VA_ARGS__

namespace replaced {
REPLACING("_ZNK2at10TensorBase14const_data_ptrEv", const void* const_data(const TensorBase& self)) {
    rotadj_lend(self);
    return self.unsafeGetTensorImpl()->data();
}
REPLACING("_ZNK2at10TensorBase16mutable_data_ptrEv", void* mutable_data(const TensorBase& self)) {
    rotadj_lend(self);
    return self.unsafeGetTensorImpl()->mutable_data();
}
REPLACING("_ZNK2at10TensorBase7storageEv", const Storage& storage(const TensorBase& self)) {
    const Storage& own = self.unsafeGetTensorImpl()->storage();
    if (self.is_cuda()) rotadjLend(own.data(), own.nbytes());
    return own;
}
}  // namespace replaced

namespace c10::cuda {
namespace CUDACachingAllocator {
// Its inline functions call through this, and none of them may be reached.
static void refuse() { rotadj_refuse("c10::cuda::CUDACachingAllocator"); }
static struct Refusing {
    void (**table)() = entries;
    void (*entries[128])();
    Refusing() { std::fill(std::begin(entries), std::end(entries), refuse); }
} refusing;
std::atomic<CUDAAllocator*> allocator{reinterpret_cast<CUDAAllocator*>(&refusing)};
}  // namespace CUDACachingAllocator

static void raise_if(int32_t error) {
    if (error) cudaGetLastError();
    TORCH_CHECK(!error, "CUDA error: ", cudaGetErrorString(static_cast<cudaError_t>(error)));
}
// From torch 2.14, `C10_CUDA_CHECK` passes a capture of the driver's log too.
REPLACING("_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_jb", void older_check(int32_t error)) { raise_if(error); }
REPLACING("_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_jbPNS0_19CUDAErrorLogCaptureE",
          void newer_check(int32_t error)) { raise_if(error); }
REPLACING("_ZN3c104cuda19CUDAErrorLogCaptureC1Ev", void capture_log()) {}
REPLACING("_ZN3c104cuda19CUDAErrorLogCapture20get_error_log_suffixB5cxx11Ev", std::string captured_log()) { return ""; }
DeviceIndex device_count() noexcept { return guard().deviceCount(); }
DeviceIndex device_count_ensure_non_zero() { return device_count(); }
DeviceIndex current_device() { return guard().getDevice().index(); }
cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t GetDevice(DeviceIndex* device) { *device = current_device(); return cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return guard().exchangeDevice(Device(kCUDA, device)).index(); }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
void warn_or_error_on_sync() {}

// A stream's id is its handle.
cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id()); }
bool CUDAStream::query() const { return unwrap().query(); }
void CUDAStream::synchronize() const { unwrap().synchronize(); }
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) {
    return CUDAStream(Stream(Stream::UNSAFE, or_current(device), reinterpret_cast<StreamId>(stream)));
}
CUDAStream getDefaultCUDAStream(DeviceIndex device) { return getStreamFromExternal(nullptr, device); }
CUDAStream getCurrentCUDAStream(DeviceIndex device) { return CUDAStream(guard().getStream(or_current(device))); }
void setCurrentCUDAStream(CUDAStream stream) { guard().exchangeStream(stream); }
CUDAStream getStreamFromPool(int priority, DeviceIndex device) {
    return CUDAStream(guard().getNewStream(or_current(device), priority));
}
CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex device) { return getStreamFromPool(-is_urgent, device); }
std::ostream& operator<<(std::ostream& out, const CUDAStream& stream) { return out << stream.unwrap(); }
}  // namespace c10::cuda

namespace at::cuda {
cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
    static std::map<DeviceIndex, cudaDeviceProp> known;
    static std::mutex lock;
    device = or_current(device).index();
    std::lock_guard held(lock);
    C10_CUDA_CHECK(cudaGetDeviceProperties(&known[device], device));
    return &known[device];
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }
int warp_size() { return getCurrentDeviceProperties()->warpSize; }

static cublasHandle_t blas_handle() {
    thread_local cublasHandle_t handle;
    if (!handle) cublasCreate(&handle);
    cublasSetStream(handle, c10::cuda::getCurrentCUDAStream());
    return handle;
}
// Its signature has changed between versions.
REPLACING("_ZN2at4cuda24getCurrentCUDABlasHandleEv", cublasHandle_t older_blas()) { return blas_handle(); }
REPLACING("_ZN2at4cuda24getCurrentCUDABlasHandleEb", cublasHandle_t newer_blas()) { return blas_handle(); }
namespace blas {
const char* _cublasGetErrorEnum(cublasStatus_t status) { return cublasGetStatusName(status); }
}
}  // namespace at::cuda
