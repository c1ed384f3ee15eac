// A second torch device whose memory and kernels are the CPU's. It refuses mixed devices, gets
// autograd's device thread, and counts the calls that would make a host wait for an accelerator.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <set>

namespace {
using namespace at;
using std::optional;

constexpr auto kStandIn = c10::DeviceType::PrivateUse1;
const Device kDevice(kStandIn, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1), kCpuKeys(c10::DispatchKey::CPU);
// The host needs their results: a truth value, or a shape that depends on the data.
const std::set<std::string> kWaiting = {
    "aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::bincount"};

std::atomic<long> waits{0}, bytes_to_host{0};
bool limited = false;  // no `take` and no float64
thread_local int kernel_depth = 0;  // a kernel's own copies are no transfers

struct InKernel {
  InKernel() { ++kernel_depth; }
  ~InKernel() { --kernel_depth; }
};

struct HostAllocator final : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kStandIn> {
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override { ++waits; }
};

struct Hooks final : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};

ScalarType supported(optional<ScalarType> asked) {
  const auto dtype = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(!(limited && dtype == kDouble), "the stand-in device has no float64");
  return dtype;
}

Tensor allocate(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device>,
                optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, supported(dtype), format);
}

Tensor allocate_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                        optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, supported(dtype));
}

Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto options = tensor.options().device(kCPU);
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor copy_values(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!kernel_depth && from.is_cpu() != to.is_cpu()) {
    waits += !non_blocking;
    if (to.is_cpu()) bytes_to_host += from.nbytes();
  }
  if (to.numel()) host_view(to).copy_(host_view(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return copy_values(from, to, true);
}

Scalar read_scalar(const Tensor& tensor) {
  if (!kernel_depth) {
    ++waits;
    bytes_to_host += tensor.nbytes();
  }
  return host_view(tensor).item();
}

void change_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kCpuKeys, stack);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(!(limited && name == "aten::take"), "the stand-in has no ", name);
  const bool indexes = name == "aten::index" || name.find("index_put") != std::string::npos;
  bool must_wait = kWaiting.count(name);
  const auto check = [&](const Tensor& tensor) {
    if (!tensor.defined()) return;
    const bool is_from_host = tensor.is_cpu() && tensor.dim();
    TORCH_CHECK(indexes || !is_from_host, "Expected all tensors to be on the same device, but ",
                "found at least two devices, standin:0 and cpu! (", name, ")");
    must_wait |= is_from_host || (indexes && tensor.scalar_type() == kBool);
  };
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (!argument.isList()) continue;
    for (const auto& element : argument.toListRef())
      if (element.isTensor()) check(element.toTensor());
  }
  waits += must_wait && !kernel_depth;
  InKernel in_kernel;
  native::cpu_fallback(op, stack);
}

const bool registered = [] {
  c10::SetAllocator(kStandIn, &allocator);
  RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
}  // namespace

extern "C" long stand_in_waits() { return waits; }
extern "C" long stand_in_bytes_to_host() { return bytes_to_host; }
extern "C" void stand_in_limit() { limited = true; }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &allocate);
  library.impl("empty_strided", &allocate_strided);
  library.impl("_copy_from", &copy_values);
  library.impl("_copy_from_and_resize", &resize_and_copy);
  library.impl("_local_scalar_dense", &read_scalar);
  for (const auto name : {"as_strided", "view", "_reshape_alias", "unfold", "resize_",
                          "view_as_real", "view_as_complex", "set_.source_Storage",
                          "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&change_metadata>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
