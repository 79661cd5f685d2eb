// Linked into each extension, so that its C++ sees tensors on the devices that Python does.
//
// To libtorch every tensor stays a CPU tensor. An extension is compiled without inlining, so the
// inline methods that tell a device are weak symbols there, and the strong ones here replace
// them. The rest is what a CUDA build of torch would supply. `bridge.py` has the other side.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/impl/CUDAGuardImpl.h>

using namespace c10;
using at::Tensor;
using at::TensorBase;
using std::optional;

extern "C" {
int rotadjDeviceOf(const StorageImpl*, int* device);
int rotadjLend(const StorageImpl*, const void* start, size_t size);
int rotadjBorrow(const StorageImpl*, int device);
int rotadjGetStream(int device, StreamId*);
int rotadjSetStream(int device, StreamId);
int rotadjRefuse(const char* what);
}

static const StorageImpl* storage_of(const TensorBase& tensor) {
    return tensor.has_storage() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

// The tensor's device, or -1 if it is on none of ours.
static int index_of(const TensorBase& tensor) {
    int device = -1;
    if (auto storage = storage_of(tensor)) rotadjDeviceOf(storage, &device);
    return device;
}

static Device place_of(const TensorBase& tensor) {
    int index = index_of(tensor);
    return index < 0 ? tensor.unsafeGetTensorImpl()->device() : Device(kCUDA, index);
}

static DeviceIndex or_current(DeviceIndex device) {
    return device < 0 ? cuda::current_device() : device;
}

// Kernels may reach a view's memory once C++ has asked for its address.
extern "C" void rotadj_lend(const TensorBase& tensor) {
    if (!storage_of(tensor) || !tensor.numel()) return;
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); axis++)
        last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
    rotadjLend(storage_of(tensor), tensor.unsafeGetTensorImpl()->data(), (last + 1) * tensor.itemsize());
}

#define REPLACING(symbol, ...) \
    __VA_ARGS__ __asm__(symbol); \
    __VA_ARGS__

namespace replaced {
REPLACING("_ZNK2at10TensorBase6deviceEv", Device device(const TensorBase& self)) {
    return place_of(self);
}
REPLACING("_ZNK2at10TensorBase7is_cudaEv", bool is_cuda(const TensorBase& self)) {
    return index_of(self) >= 0;
}
REPLACING("_ZNK2at10TensorBase6is_cpuEv", bool is_cpu(const TensorBase& self)) {
    return index_of(self) < 0 && self.unsafeGetTensorImpl()->is_cpu();
}
REPLACING("_ZNK2at10TensorBase10get_deviceEv", DeviceIndex get_device(const TensorBase& self)) {
    return place_of(self).index();
}
REPLACING("_ZNK2at6Tensor4typeEv", at::DeprecatedTypeProperties& type(const TensorBase& self)) {
    auto plain = dispatchKeyToBackend(legacyExtractDispatchKey(self.key_set()));
    return at::globalDeprecatedTypePropertiesRegistry().getDeprecatedTypeProperties(
        index_of(self) < 0 ? plain : Backend::CUDA, self.scalar_type());
}
REPLACING("_ZNK2at10TensorBase14const_data_ptrEv", const void* const_data(const TensorBase& self)) {
    rotadj_lend(self);
    return self.unsafeGetTensorImpl()->data();
}
REPLACING("_ZNK2at10TensorBase16mutable_data_ptrEv", void* mutable_data(const TensorBase& self)) {
    rotadj_lend(self);
    return self.unsafeGetTensorImpl()->mutable_data();
}
REPLACING("_ZNK2at10TensorBase7storageEv", const Storage& storage(const TensorBase& self)) {
    if (auto own = storage_of(self)) rotadjLend(own, own->data(), own->nbytes());
    return self.unsafeGetTensorImpl()->storage();
}
// This file has `getDeviceGuardImpl` itself, so `bridge.py` puts this one in its place.
extern "C" const impl::DeviceGuardImplInterface* rotadj_guard(DeviceType type) {
    static const cuda::impl::CUDAGuardImpl own;
    if (type == kCUDA) return &own;
    auto other = impl::device_guard_impl_registry[static_cast<size_t>(type) & 0xFF].load();
    TORCH_CHECK(other, "PyTorch is not linked with support for ", type, " devices");
    return other;
}

Tensor make_plainly(at::TensorMaker&) __asm__("__real__ZN2at11TensorMaker11make_tensorEv");
REPLACING("__wrap__ZN2at11TensorMaker11make_tensorEv", Tensor from_blob(at::TensorMaker& maker)) {
    Device device = maker.device_.value_or(maker.opts_.device());
    if (!device.is_cuda()) return make_plainly(maker);
    maker.device_ = std::nullopt;
    maker.opts_ = maker.opts_.device(kCPU);
    Tensor tensor = make_plainly(maker);
    rotadjBorrow(storage_of(tensor), or_current(device.index()));
    return tensor;
}
}  // namespace replaced

// libtorch would see no move from a device to the host, so that is asked for as "cpu:0".
Tensor at::_ops::to_dtype_layout::call(
    const Tensor& self, optional<ScalarType> dtype, optional<Layout> layout, optional<Device> device,
    optional<bool>, bool non_blocking, bool copy, optional<MemoryFormat> format) {
    Device from = place_of(self), to = device.value_or(from);
    if (to.is_cuda()) to.set_index(or_current(to.index()));
    if ((to == from || (to.is_cpu() && from.is_cpu())) && layout.value_or(self.layout()) == self.layout())
        return to_dtype::call(self, dtype.value_or(self.scalar_type()), non_blocking, copy, format);
    return _to_copy::call(self, dtype, layout, to.is_cpu() ? Device(kCPU, 0) : to, {}, non_blocking, format);
}
Tensor at::_ops::to_device::call(
    const Tensor& self, Device device, ScalarType dtype, bool non_blocking, bool copy,
    optional<MemoryFormat> format) {
    return to_dtype_layout::call(self, dtype, {}, device, {}, non_blocking, copy, format);
}
Tensor at::_ops::to_other::call(
    const Tensor& self, const Tensor& other, bool non_blocking, bool copy, optional<MemoryFormat> format) {
    return to_device::call(self, place_of(other), other.scalar_type(), non_blocking, copy, format);
}

namespace c10::cuda {
namespace CUDACachingAllocator {
// Its inline functions call through this, and none of them may be reached.
static void refuse() {
    rotadjRefuse("torch's caching allocator, from C++");
    TORCH_CHECK(false, "cannot emulate torch's caching allocator, from C++");
}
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
DeviceIndex device_count() noexcept { int count; cudaGetDeviceCount(&count); return count; }
DeviceIndex device_count_ensure_non_zero() { return device_count(); }
DeviceIndex current_device() { int device; cudaGetDevice(&device); return device; }
cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t GetDevice(DeviceIndex* device) { *device = current_device(); return cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) {
    DeviceIndex before = current_device();
    set_device(device);
    return before;
}
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
void warn_or_error_on_sync() {}

// A stream's id is its handle.
cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id()); }
bool CUDAStream::query() const { return cudaStreamQuery(stream()) == cudaSuccess; }
void CUDAStream::synchronize() const {
    DeviceIndex before = ExchangeDevice(device_index());
    cudaError_t status = cudaStreamSynchronize(stream());
    set_device(before);
    C10_CUDA_CHECK(status);
}
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) {
    return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, or_current(device)), reinterpret_cast<StreamId>(stream)));
}
CUDAStream getDefaultCUDAStream(DeviceIndex device) { return getStreamFromExternal(nullptr, device); }
CUDAStream getCurrentCUDAStream(DeviceIndex device) {
    StreamId id = 0;
    C10_CUDA_CHECK(static_cast<cudaError_t>(rotadjGetStream(or_current(device), &id)));
    return getStreamFromExternal(reinterpret_cast<cudaStream_t>(id), device);
}
void setCurrentCUDAStream(CUDAStream stream) {
    C10_CUDA_CHECK(static_cast<cudaError_t>(rotadjSetStream(stream.device_index(), stream.id())));
}
CUDAStream getStreamFromPool(int priority, DeviceIndex device) {
    cudaStream_t stream;
    DeviceIndex before = ExchangeDevice(or_current(device));
    C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
    set_device(before);
    return getStreamFromExternal(stream, device);
}
CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex device) {
    return getStreamFromPool(is_urgent ? -1 : 0, device);
}
std::ostream& operator<<(std::ostream& out, const CUDAStream& stream) { return out << stream.unwrap(); }
}  // namespace c10::cuda

namespace at::cuda {
cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
    static std::map<DeviceIndex, cudaDeviceProp> known;
    static std::mutex lock;
    std::lock_guard guard(lock);
    C10_CUDA_CHECK(cudaGetDeviceProperties(&known[or_current(device)], or_current(device)));
    return &known[or_current(device)];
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

namespace torch::cuda {
DeviceIndex device_count() { return c10::cuda::device_count(); }
bool is_available() { return true; }
void synchronize(int64_t device) {
    DeviceIndex before = c10::cuda::ExchangeDevice(or_current(device));
    cudaError_t status = cudaDeviceSynchronize();
    c10::cuda::set_device(before);
    C10_CUDA_CHECK(status);
}
}  // namespace torch::cuda

// These checks of `ATen/TensorUtils.h` would look at the devices from within libtorch.
namespace at {
struct TensorArg { const Tensor& tensor; const char* name; int position; };
void checkSameGPU(const char* caller, const TensorArg& first, const TensorArg& second) {
    TORCH_CHECK(index_of(first.tensor) >= 0 && index_of(first.tensor) == index_of(second.tensor),
                "Expected '", first.name, "' and '", second.name, "' to be on one GPU, but got ",
                place_of(first.tensor), " and ", place_of(second.tensor),
                " (while checking arguments for ", caller, ")");
}
void checkAllSameGPU(const char* caller, ArrayRef<TensorArg> arguments) {
    const TensorArg* first = nullptr;
    for (auto& each : arguments)
        if (each.tensor.defined()) first ? checkSameGPU(caller, *first, each) : void(first = &each);
}
void checkDeviceType(const char* caller, ArrayRef<Tensor> tensors, DeviceType type) {
    for (auto& each : tensors)
        TORCH_CHECK(!each.defined() || place_of(each).type() == type, "Expected tensor to have ", type,
                    " DeviceType, but got ", place_of(each), " (while checking arguments for ", caller, ")");
}
}  // namespace at
