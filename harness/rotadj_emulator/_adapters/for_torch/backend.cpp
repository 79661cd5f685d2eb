// What torch's C++ needs of a CUDA backend: allocators, a device guard, generators and hooks.
//
// It holds no state but the generators'. `backend.py` and `allocator.py` answer its calls. It
// includes only light headers, and none of Python's or CUDA's, so that g++ alone builds it quickly.
#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

using namespace c10;
using Word = uint64_t;

PyObject* THPVariable_Wrap(const at::TensorBase&);

#define EXPORTED(name, ...) int name(__VA_ARGS__) __asm__("__wrap_" #name)
extern "C" {
int Py_IsInitialized(), PyGILState_Ensure();
void PyGILState_Release(int), PyErr_SetString(PyObject*, const char*);
void PyErr_Fetch(PyObject**, PyObject**, PyObject**), PyErr_Restore(PyObject*, PyObject*, PyObject*);
extern PyObject* PyExc_RuntimeError;

EXPORTED(rotadjAllocate, Word size, int is_pinned, void** address, int* device);
EXPORTED(rotadjDeviceOf, const void* address, int* device);
EXPORTED(rotadjIsPinned, const void* address, int* answer);
EXPORTED(rotadjCopy, void* target, const void* source, Word size);
EXPORTED(rotadjRecordStream, void* address, int device, StreamId);
EXPORTED(rotadjExchangeDevice, int device, int makes_context, int* before);
EXPORTED(rotadjHasContext, int device, int* answer);
EXPORTED(rotadjGetStream, int device, StreamId*);
EXPORTED(rotadjSetStream, int device, StreamId);
EXPORTED(rotadjPoolStream, int device, int priority, StreamId*);
EXPORTED(rotadjStreamBusy, int device, StreamId, int* answer);
EXPORTED(rotadjAwaitStream, int device, StreamId);
EXPORTED(rotadjCaptureOf, int device, StreamId, Word* capture);
EXPORTED(rotadjAwaitDevice, int device);
EXPORTED(rotadjRecordEvent, void** event, int device, StreamId, int is_timed);
EXPORTED(rotadjWaitForEvent, void* event, int device, StreamId);
EXPORTED(rotadjEventBusy, void* event, int* answer);
EXPORTED(cuEventSynchronize, void* event);
EXPORTED(cuEventElapsedTime, float* milliseconds, void* first, void* second);
EXPORTED(rotadjDescribe, int status, const char** text);

int rotadj_freed_count;
}

namespace {

constexpr int OUT_OF_MEMORY = 2;
int device_count;

// Call Python. A guard may do so while an exception of Python's unwinds, which must survive that.
template <typename Function, typename... Arguments>
int quietly(Function function, Arguments... arguments) noexcept {
    if (!Py_IsInitialized()) return 0;
    PyObject *kind, *error, *frames;
    int state = PyGILState_Ensure();
    PyErr_Fetch(&kind, &error, &frames);
    int status = function(arguments...);
    PyErr_Restore(kind, error, frames);
    PyGILState_Release(state);
    return status;
}

template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
    if (int status = quietly(function, arguments...)) {
        const char* text = "";
        quietly(rotadjDescribe, status, &text);
        TORCH_CHECK_WITH(OutOfMemoryError, status != OUT_OF_MEMORY, "CUDA out of memory");
        TORCH_CHECK(false, text);
    }
}

// Call a function that answers through its last argument. Once Python has ended, that is 0.
template <typename Answer = int, typename Function, typename... Arguments>
Answer ask(Function function, Arguments... arguments) {
    Answer answer = 0;
    call(function, arguments..., &answer);
    return answer;
}

int exchange_device(int device) { return ask(rotadjExchangeDevice, device, true); }
int current_device() { return exchange_device(-1); }
int or_current(int device) { return device < 0 ? current_device() : device; }

// A tensor may end on any thread and under any lock. So Python learns of that later, from here.
auto& freed = *new std::vector<void*>;
auto& freed_lock = *new std::mutex;

void release(void* handle) {
    if (!handle) return;
    std::lock_guard guard(freed_lock);
    freed.push_back(handle);
    rotadj_freed_count = freed.size();
}

struct VirtualAllocator final : Allocator {
    bool is_pinned;
    explicit VirtualAllocator(bool is_pinned) : is_pinned(is_pinned) {}
    DataPtr allocate(size_t size) override {
        void* address = nullptr;
        int device = 0;
        call(rotadjAllocate, size, is_pinned, &address, &device);
        TORCH_CHECK(address || !size, "the virtual GPU has shut down");
        return {address, address, release, is_pinned ? Device(kCPU) : Device(kCUDA, device)};
    }
    DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void* target, const void* source, size_t size) const override {
        call(rotadjCopy, target, source, size);
    }
};
auto *on_device = new VirtualAllocator(false), *pinned = new VirtualAllocator(true);

// A stream's id is its handle, and an event is its handle too.
struct Guard final : impl::DeviceGuardImplInterface {
    static Stream stream(int device, StreamId id) { return Stream(Stream::UNSAFE, Device(kCUDA, device), id); }

    DeviceType type() const override { return kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return device_count; }
    Device getDevice() const override { return Device(kCUDA, current_device()); }
    Device exchangeDevice(Device device) const override { return Device(kCUDA, exchange_device(device.index())); }
    void setDevice(Device device) const override { exchange_device(device.index()); }
    void uncheckedSetDevice(Device device) const noexcept override {
        int before;
        quietly(rotadjExchangeDevice, device.index(), false, &before);
    }
    void synchronizeDevice(DeviceIndex device) const override { call(rotadjAwaitDevice, or_current(device)); }

    Stream getDefaultStream(Device device) const override { return stream(or_current(device.index()), 0); }
    Stream getStream(Device device) const override {
        int index = or_current(device.index());
        return stream(index, ask<StreamId>(rotadjGetStream, index));
    }
    Stream getNewStream(Device device, int priority) const override {
        int index = or_current(device.index());
        return stream(index, ask<StreamId>(rotadjPoolStream, index, priority));
    }
    Stream getStreamFromGlobalPool(Device device, bool is_urgent) const override {
        return getNewStream(device, -is_urgent);
    }
    Stream exchangeStream(Stream next) const override {
        Stream before = getStream(next.device());
        if (before != next) call(rotadjSetStream, next.device_index(), next.id());
        return before;
    }
    bool queryStream(const Stream& of) const override { return !ask(rotadjStreamBusy, of.device_index(), of.id()); }
    void synchronizeStream(const Stream& of) const override { call(rotadjAwaitStream, of.device_index(), of.id()); }
    void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
        call(rotadjRecordStream, data.get(), on.device_index(), on.id());
    }

    void record(void** event, const Stream& on, DeviceIndex, EventFlag flag) const override {
        call(rotadjRecordEvent, event, on.device_index(), on.id(), static_cast<int>(flag) & 1);
    }
    void block(void* event, const Stream& on) const override {
        if (event) call(rotadjWaitForEvent, event, on.device_index(), on.id());
    }
    bool queryEvent(void* event) const override { return !event || !ask(rotadjEventBusy, event); }
    void synchronizeEvent(void* event) const override {
        if (event) call(cuEventSynchronize, event);
    }
    double elapsedTime(void* first, void* second, DeviceIndex) const override {
        float milliseconds = 0;
        call(cuEventElapsedTime, &milliseconds, first, second);
        return milliseconds;
    }
    void destroyEvent(void* event, DeviceIndex) const noexcept override { release(event); }

    // Only some versions of torch have these, so they are not marked as overriding.
    void* getStreamNativeHandle(const Stream of) const { return reinterpret_cast<void*>(of.id()); }
    bool isStreamCapturing(const Stream& of) const { return getStreamCaptureId(of); }
    Word getStreamCaptureId(const Stream& of) const { return ask<Word>(rotadjCaptureOf, of.device_index(), of.id()); }
    void waitStream(const Stream& waiter, const Stream& source) const {
        void* event = nullptr;
        record(&event, source, source.device_index(), EventFlag::PYTORCH_DEFAULT);
        block(event, waiter);
        release(event);
    }
};

// The state is a card's, a seed and an offset, since kernels of other libraries draw from it.
struct VirtualGenerator final : GeneratorImpl {
    struct State { Word seed = default_rng_seed_val, offset = 0; };
    std::shared_ptr<State> state;

    explicit VirtualGenerator(DeviceIndex device, std::shared_ptr<State> state = std::make_shared<State>())
        : GeneratorImpl(Device(kCUDA, device), DispatchKeySet(DispatchKey::CUDA)), state(state) {}
    void set_current_seed(Word seed) override { *state = {seed, 0}; }
    Word current_seed() const override { return state->seed; }
    Word seed() override { return set_current_seed(detail::getNonDeterministicRandom(true)), state->seed; }
    Word get_offset() const override { return state->offset; }
    void set_offset(Word offset) override {
        TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
        state->offset = offset;
    }
    void set_state(const TensorImpl& bytes) override {
        at::detail::check_rng_state(bytes);
        TORCH_CHECK(bytes.numel() == sizeof(State) || bytes.numel() == sizeof(Word), "RNG state is wrong size");
        *state = {};
        std::memcpy(state.get(), bytes.data(), bytes.numel());
    }
    intrusive_ptr<TensorImpl> get_state() const override {
        Storage storage(Storage::use_byte_size_t(), sizeof(State), GetCPUAllocator(), true);
        std::memcpy(storage.mutable_data(), state.get(), sizeof(State));
        auto bytes = make_intrusive<TensorImpl>(std::move(storage), DispatchKey::CPU, scalarTypeToTypeMeta(kByte));
        bytes->set_sizes_contiguous({static_cast<int64_t>(sizeof(State))});
        return bytes;
    }
    void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
        TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
        state = static_cast<VirtualGenerator&>(*other).state;
    }
    intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
        return make_intrusive<VirtualGenerator>(device_.index(), state);
    }
    GeneratorImpl* clone_impl() const override {
        return new VirtualGenerator(device_.index(), std::make_shared<State>(*state));
    }
};
auto& default_generators = *new std::vector<at::Generator>;

struct Hooks final : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasCUDART() const override { return true; }
    long versionCUDART() const override { return 13000; }
    std::string showConfig() const override { return "  - rotadj's virtual GPU\n"; }
    int getNumGPUs() const override { return device_count; }
    DeviceIndex deviceCount() const override { return device_count; }
    DeviceIndex current_device() const override { return ::current_device(); }
    DeviceIndex getCurrentDevice() const override { return ::current_device(); }
    void deviceSynchronize(DeviceIndex device) const override { call(rotadjAwaitDevice, or_current(device)); }
    bool hasPrimaryContext(DeviceIndex device) const override { return ask(rotadjHasContext, device); }
    Allocator* getCUDADeviceAllocator() const override { return on_device; }
    Allocator* getPinnedMemoryAllocator() const override { return pinned; }
    bool isPinnedPtr(const void* address) const override { return ask(rotadjIsPinned, address); }
    Device getDeviceFromPtr(void* address) const override { return Device(kCUDA, ask(rotadjDeviceOf, address)); }
    const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
        return default_generators.at(or_current(device));
    }
    at::Generator getNewGenerator(DeviceIndex device) const override {
        return at::make_generator<VirtualGenerator>(device);
    }
};

// A tensor that is laid out as the model is, on other memory.
template <typename MakeStorage>
PyObject* laid_out_as(const TensorImpl* model, DispatchKey key, MakeStorage storage) try {
    auto made = make_intrusive<TensorImpl>(storage(), key, model->dtype());
    made->set_sizes_and_strides(model->sizes(), model->strides(), model->storage_offset());
    made->_set_conj(model->is_conj());
    made->_set_neg(model->is_neg());
    return THPVariable_Wrap(at::TensorBase(std::move(made)));
} catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
}

}  // namespace

extern "C" {

void rotadj_take_over(int devices) {
    device_count = devices;
    SetAllocator(kCUDA, on_device, UINT8_MAX);
    impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
    // torch has looked its hooks up for good by now. They have no data, so ours fit in their place.
    static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

void rotadj_add_default_generator(GeneratorImpl* generator) {
    default_generators.emplace_back(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

void* rotadj_next_freed() {
    std::lock_guard guard(freed_lock);
    void* handle = freed.back();
    freed.pop_back();
    rotadj_freed_count = freed.size();
    return handle;
}

// A CPU tensor on a device tensor's memory. It shares the sibling's storage, if there is one.
PyObject* rotadj_on_host(const TensorImpl* tensor, const TensorImpl* sibling) {
    return laid_out_as(tensor, DispatchKey::CPU, [&] {
        const Storage& own = tensor->storage();
        DataPtr data(const_cast<void*>(own.data()), Device(kCPU));
        if (sibling) return sibling->storage();
        return Storage(Storage::use_byte_size_t(), own.nbytes(), std::move(data), GetCPUAllocator(), true);
    });
}

// A device tensor that owns a new allocation, and gets the model's bytes if that has any.
PyObject* rotadj_on_device(const TensorImpl* model, void* address, Word size, int device) {
    return laid_out_as(model, DispatchKey::CUDA, [&] {
        if (size && model->is_cpu()) std::memcpy(address, model->storage().data(), size);
        DataPtr data(address, address, release, Device(kCUDA, device));
        return Storage(Storage::use_byte_size_t(), size, std::move(data), on_device, true);
    });
}

PyObject* rotadj_on_meta(const TensorImpl* tensor) {
    return laid_out_as(tensor, DispatchKey::Meta, [&] {
        return Storage(Storage::use_byte_size_t(), tensor->storage().nbytes(), GetAllocator(kMeta), true);
    });
}

void rotadj_swap_memory(StorageImpl* first, StorageImpl* second) {
    size_t size = first->nbytes();
    first->set_nbytes(second->nbytes());
    second->set_nbytes(size);
    first->set_data_ptr_noswap(second->set_data_ptr(std::move(first->mutable_data_ptr())));
}

void rotadj_mark_as_number(TensorImpl* tensor) { tensor->set_wrapped_number(true); }
}
