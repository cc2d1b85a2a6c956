// A CUDA device for the CPU build of torch. Its tensors say cuda:0 and live in host memory.
// Each operation relabels its arguments as CPU tensors, runs the CPU kernel, and relabels the results.
// simulated_cuda.py builds and loads this file, and says what is and is not imitated.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>

using c10::Device;
using c10::DeviceIndex;
using c10::DeviceType;
using c10::DispatchKey;
using c10::Stream;
using Tensors = std::vector<at::Tensor>;

static const Device GPU(DeviceType::CUDA, 0), CPU(DeviceType::CPU);

// What torch asks of a device: there is one, with one stream, whose work is always done.

struct Guard : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  static Stream only() { return Stream(Stream::DEFAULT, GPU); }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return only(); }
  Stream getDefaultStream(Device) const override { return only(); }
  Stream getNewStream(Device, int) const override { return only(); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return only(); }
  Stream exchangeStream(Stream) const noexcept override { return only(); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
};

// Changing the device that a tensor claims to be on.

struct Unlocked : c10::TensorImpl {  // device_opt_ is protected
  static void set_device(c10::TensorImpl* tensor, Device device) { tensor->*(&Unlocked::device_opt_) = device; }
};

static void label(const at::Tensor& tensor, Device device) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (impl->device() != device) {
    impl->_change_backend_component_keys(device);
    Unlocked::set_device(impl, device);
  }
  if (impl->has_storage()) {
    impl->storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}

static void collect(const c10::IValue& value, Tensors& into) {
  if (value.isTensor() && value.toTensor().defined()) {
    into.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) collect(item, into);
  }
}

// One call of an operation, and what real CUDA would make of it.

struct Call {
  std::string name;
  Tensors all, on_gpu, on_host;
  bool to_gpu = false, to_host = false;  // by a `device` argument
  bool non_blocking = false, indexed_by_mask = false;

  // Also rewrites a `device` argument of cuda to cpu, for the CPU kernel.
  Call(const c10::FunctionSchema& schema, c10::IValue* values) : name(schema.name().substr(strlen("aten::"))) {
    for (const auto& argument : schema.arguments()) {
      auto& value = *values++;
      Tensors found;
      collect(value, found);
      for (const auto& tensor : found) {
        all.push_back(tensor);
        (tensor.is_cuda() ? on_gpu : on_host).push_back(tensor);
        indexed_by_mask |= argument.name() == "indices" && tensor.scalar_type() == at::kBool;
      }
      if (value.isDevice()) {
        (value.toDevice().is_cuda() ? to_gpu : to_host) = true;
        value = CPU;
      }
      if (value.isStorage()) {  // that of set_, which is labelled again with the result
        value.toStorage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(CPU);
      }
      if (argument.name() == "non_blocking") non_blocking = value.toBool();
    }
  }

  bool is(std::initializer_list<const char*> names) const {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  bool indexes() const { return is({"index", "index_put_", "_index_put_impl_"}); }

  bool has_host_array() const {
    return std::any_of(on_host.begin(), on_host.end(), [](const auto& tensor) { return tensor.dim() > 0; });
  }

  bool makes_host_wait() const {
    if (name == "copy_") return on_gpu.size() == 1 && !non_blocking;
    if (name == "_to_copy") return (on_gpu.empty() ? to_gpu : to_host) && !non_blocking;
    if (indexes()) return indexed_by_mask || has_host_array();
    return is({"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"});
  }

  // A GPU sums these in fp32 and rounds once. The CPU's own fp16 kernels are also a hundred times slower.
  bool accumulates_in_fp32() const {
    return is({"convolution", "convolution_backward"}) && all[0].scalar_type() == at::kHalf;
  }

  bool gives_gpu_results() const { return to_gpu || !(to_host || (name == "copy_" && !all[0].is_cuda())); }

  void check() const {
    bool may_mix = indexes() || is({"copy_", "_to_copy", "_foreach_copy_", "_pack_padded_sequence", "set_"});
    bool unscales = name == "_amp_foreach_non_finite_check_and_unscale_";
    bool refuses_scalars = unscales || is({"cat", "stack", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"});
    bool mixed = !on_gpu.empty() && (refuses_scalars ? !on_host.empty() : has_host_array());
    TORCH_CHECK(may_mix || !mixed, "Expected all tensors to be on the same device, but found cuda:0 and cpu (", name, ")");
    TORCH_CHECK_NOT_IMPLEMENTED(
        !unscales || all[0].scalar_type() != at::kBFloat16, "\"", name, "cuda\" not implemented for 'BFloat16'");
  }
};

enum SyncDebugMode { SILENT, WARN, RAISE };
static int sync_debug_mode = SILENT;
static thread_local int depth = 0;  // a CPU kernel may call other operations

struct OnHost {  // for the length of a CPU kernel, even one that throws
  Tensors tensors;
  explicit OnHost(const Tensors& arguments) : tensors(arguments) {
    depth++;
    for (const auto& tensor : tensors) label(tensor, CPU);
  }
  ~OnHost() {
    depth--;
    for (const auto& tensor : tensors) label(tensor, GPU);
  }
};

static void convert(torch::jit::Stack& stack, size_t first, at::ScalarType dtype) {
  for (size_t i = first; i < stack.size(); i++) {
    if (stack[i].isTensor() && stack[i].toTensor().defined()) stack[i] = stack[i].toTensor().to(dtype);
  }
}

static void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  size_t first = stack->size() - op.schema().arguments().size();
  Call call(op.schema(), stack->data() + first);
  call.check();
  if (depth == 0 && sync_debug_mode != SILENT && call.makes_host_wait()) {
    TORCH_CHECK(sync_debug_mode != RAISE, "called a synchronizing CUDA operation");
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  bool gpu_results = call.gives_gpu_results();
  OnHost relabelled(call.on_gpu);
  {
    c10::impl::ExcludeDispatchKeyGuard done(
        c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    if (call.accumulates_in_fp32()) convert(*stack, first, at::kFloat);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    if (call.accumulates_in_fp32()) convert(*stack, first, at::kHalf);
  }
  Tensors results;
  size_t last = call.name == "_pack_padded_sequence" ? first + 1 : stack->size();  // its batch sizes stay on the host
  for (size_t i = first; gpu_results && i < last; i++) collect((*stack)[i], results);
  for (const auto& result : results) {
    auto same = [&](const auto& tensor) { return tensor.is_same(result); };
    if (std::none_of(call.on_host.begin(), call.on_host.end(), same)) relabelled.tensors.push_back(result);
  }
}

static bool needs_kernel(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(DispatchKey::CUDA)) return false;
  if (op.hasKernelForDispatchKey(DispatchKey::CPU)) return true;
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) return false;  // it is made of other operations
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

extern "C" void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

extern "C" void install() {
  c10::impl::device_guard_impl_registry[size_t(DeviceType::CUDA)].store(new Guard());
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();  // over the stub, for good
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& id : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(id);
    if (op && id.name.starts_with("aten::") && needs_kernel(*op)) {
      auto name = id.name + (id.overload_name.empty() ? "" : "." + id.overload_name);
      library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
    }
  }
}
