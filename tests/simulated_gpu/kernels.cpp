// ATen's kernels for the simulated GPU: the tensors are labelled as the host's while the CPU's kernel runs. What CUDA
// is known to refuse is refused. The package's own operators get nothing here, so they run as they would on a GPU.
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "bridge/compound/kind.h"
#include "bridge/plan.h"
#include "bridge/registration.h"
#include "device.h"
#include "launch.h"

namespace torch_npu::simulated_gpu {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::kCUDA;
using torch::jit::Stack;
using Names = std::initializer_list<std::string_view>;

bool starts_with_any(std::string_view text, Names starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

bool mentions_any(std::string_view text, Names words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

// An operator's entry in native_functions.yaml, which ships in torchgen.
struct Declaration {
  std::string keys = " ";  // that have kernels, between spaces
  std::string delegate;
  bool checks_devices = true;

  bool has(const std::string& key) const { return keys.find(" " + key + " ") != std::string::npos; }
};

std::unordered_map<std::string, Declaration> read_declarations() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&at::detail::empty_generic), &library);
  const auto packages = std::filesystem::path(library.dli_fname).parent_path() / "../..";
  std::ifstream file(packages / "torchgen/packaged/ATen/native/native_functions.yaml");
  TORCH_CHECK(file, "The simulated GPU found no native_functions.yaml under ", packages.string());
  std::unordered_map<std::string, Declaration> all;
  Declaration* entry = nullptr;
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("- func: ")) {
      entry = &all["aten::" + line.substr(colon + 2, line.find('(') - colon - 2)];
    } else if (line.starts_with("  structured_delegate: ")) {
      entry->delegate = "aten::" + line.substr(colon + 2, line.find(' ', colon + 2) - colon - 2);
    } else if (line.starts_with("  device_check: NoCheck")) {
      entry->checks_devices = false;
    } else if (line.starts_with("    ") && colon != std::string::npos) {
      std::ranges::replace(line, ',', ' ');
      entry->keys += line.substr(0, colon) + " ";
    }
  }
  return all;
}

struct DeviceAccess : c10::TensorImpl {
  static std::optional<c10::Device>& of(c10::TensorImpl& tensor) { return tensor.*&DeviceAccess::device_opt_; }
};

// The tensor, and before it the dense parts of a compound one.
template <class Visit>
void for_each_part(const Tensor& tensor, const Visit& visit) {
  if (!is_dense(tensor)) {
    for (const Tensor& part : split(tensor).dense) {
      visit(part);
    }
  }
  visit(tensor);
}

void label(const Tensor& tensor, c10::Device device) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl._change_backend_component_keys(device);
  DeviceAccess::of(impl) = device;
  if (impl.has_storage()) {
    impl.unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}

const void* memory_of(const Tensor& tensor) { return tensor.has_storage() ? tensor.storage().data() : nullptr; }

// The tensors of one call. Its results move to the current GPU, unless they are arguments from the host.
class Disguise {
 public:
  Disguise() = default;
  Disguise(const Disguise&) = delete;
  Disguise& operator=(const Disguise&) = delete;

  ~Disguise() {
    for (const auto& [tensor, device] : devices_) {
      label(tensor, device);
    }
  }

  void add_argument(const Tensor& tensor, bool written) {
    for_each_part(tensor, [&](const Tensor& part) {
      devices_.emplace_back(part, part.device());
      uses_.push_back({memory_of(part), written});
    });
    if (written && tensor.is_cuda()) {
      written_.push_back(tensor);
    }
  }

  void put_on() const {
    for (const auto& [tensor, device] : devices_) {
      label(tensor, c10::kCPU);
    }
  }

  void add_result(const Tensor& tensor, c10::Device gpu) {
    for_each_part(tensor, [&](const Tensor& part) {
      const bool from_host = std::ranges::any_of(devices_, [&](const auto& entry) {
        return entry.second.is_cpu() &&
               (entry.first.is_same(part) ||
                (entry.first.has_storage() && part.has_storage() && entry.first.is_alias_of(part)));
      });
      if (!from_host) {
        move_to_device(part);
        devices_.emplace_back(part, gpu);
        uses_.push_back({memory_of(part), true});
      }
    });
  }

  // Kernels may have given these other memory.
  const std::vector<Tensor>& written() const { return written_; }
  const std::vector<Use>& uses() const { return uses_; }

 private:
  static void move_to_device(const Tensor& tensor) {
    c10::Allocator* allocator = c10::GetAllocator(kCUDA);
    c10::StorageImpl* storage = tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
    if (storage != nullptr && storage->allocator() != allocator && !is_device_memory(storage->data())) {
      const size_t bytes = storage->data() != nullptr ? storage->nbytes() : 0;
      c10::DataPtr data = allocator->allocate(bytes);
      std::copy_n(static_cast<const std::byte*>(storage->data()), bytes, static_cast<std::byte*>(data.get()));
      storage->set_data_ptr_noswap(std::move(data));
      storage->set_allocator(allocator);
    }
  }

  std::vector<std::pair<Tensor, c10::Device>> devices_;
  std::vector<Tensor> written_;
  std::vector<Use> uses_;
};

// A GPU sums in other orders and has other transcendental functions. With SIMULATED_GPU_ROUNDING set, the last bit of
// such results is changed, which finds the tests that expect the CPU's. Those that look exact are left alone.
void round_differently(const std::string& op, const Tensor& result) {
  static const bool wanted = std::getenv("SIMULATED_GPU_ROUNDING") != nullptr;
  if (wanted && is_dense(result) && result.scalar_type() == at::kFloat && result.is_non_overlapping_and_dense() &&
      mentions_any(op, {"mm",      "::addmv",     "::dot",   "sum",    "::mean",    "::var",    "::std",  "norm",
                        "softmax", "convolution", "::exp",   "::log_", "::sin",     "::cos",    "::tanh", "sigmoid",
                        "::gelu",  "::silu",      "::rsqrt", "loss",   "::linalg_", "avg_pool", "linear"})) {
    for (uint32_t& bits : std::span(static_cast<uint32_t*>(result.data_ptr()), result.numel())) {
      bits ^= (bits & 0xFFEU) != 0 ? 1U : 0U;
    }
  }
}

const c10::impl::DeviceGuardImplInterface& cuda() { return *c10::impl::getDeviceGuardImpl(kCUDA); }

void order(c10::Device first, c10::Device second) {
  c10::Event event(kCUDA);
  c10::DeviceGuard guard(first);
  event.record(cuda().getStream(first));
  guard.reset_device(second);
  event.block(cuda().getStream(second));
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(DispatchKey cpu_key, bool checks_devices) : cpu_key_(cpu_key), checks_devices_(checks_devices) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    std::call_once(planned_, [&] { plan_ = std::make_unique<Plan>(op); });
    const std::string& name = op.operator_name().name;
    c10::IValue* arguments = stack->data() + (stack->size() - plan_->argument_count);
    const c10::Device gpu = common_gpu(op, arguments);
    const c10::DeviceGuard guard(gpu);
    check_dtypes(name, arguments);

    // A copy between GPUs runs on the source's stream, between two barriers with the destination's.
    const bool is_copy = name == "aten::copy_";
    const c10::Device source = is_copy ? arguments[1].toTensor().device() : gpu;
    const c10::Device worker = source.is_cuda() ? source : gpu;
    const bool transfers = is_copy && source.type() != arguments[0].toTensor().device().type();
    const bool waits = transfers ? !arguments[2].toBool()
                                 : starts_with_any(name, {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"});
    if (worker != gpu) {
      order(gpu, worker);
    }
    run(op, *stack, gpu, cuda().getStream(worker));
    if (worker != gpu) {
      order(worker, gpu);
    }
    if (waits) {
      cuda().synchronizeStream(cuda().getStream(gpu));
    }
  }

 private:
  c10::Device common_gpu(const c10::OperatorHandle& op, const c10::IValue* arguments) const {
    const std::string& name = op.operator_name().name;
    std::optional<c10::Device> gpu;
    std::optional<c10::Device> other;
    for (const Plan::Argument& argument : plan_->arguments) {
      const c10::IValue& value = arguments[argument.position];
      if (value.isDevice() && value.toDevice().is_cuda()) {
        gpu = cuda().getStream(value.toDevice()).device();
      }
      for_each_tensor(value, [&](const Tensor& tensor) {
        const bool may_be_on_host = argument.any_device || name == "aten::_nested_from_padded" ||
                                    (tensor.dim() == 0 && !argument.written && !checks_devices_);
        gpu = !gpu && tensor.is_cuda() ? tensor.device() : gpu;
        if (tensor.device() != gpu && name != "aten::copy_" && !(tensor.is_cpu() && may_be_on_host)) {
          other = tensor.device();
        }
      });
    }
    const c10::Device found = gpu.value_or(cuda().getDevice());
    TORCH_CHECK(!other, "Expected all tensors to be on the same device, but found at least two devices, ", found,
                " and ", other.value_or(found), ", in ", op.operator_name());
    return found;
  }

  static void check_dtypes(const std::string& name, const c10::IValue* arguments) {
    const bool needs_floats =
        name == "aten::mm" || starts_with_any(name, {"aten::addmm", "aten::addbmm", "aten::addmv", "aten::bmm",
                                                     "aten::baddbmm", "aten::dot", "aten::vdot", "aten::convolution",
                                                     "aten::avg_pool", "aten::max_pool", "aten::upsample_bi"});
    if (needs_floats) {
      const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
      TORCH_CHECK_NOT_IMPLEMENTED(!c10::isIntegralType(dtype, /*includeBool=*/true), '"', name,
                                  "_cuda\" not implemented for '", dtype, "'");
    }
    if (name == "aten::native_layer_norm" || name == "aten::native_group_norm") {
      for_each_tensor(arguments[name == "aten::native_layer_norm" ? 2 : 1], [&](const Tensor& weight) {
        const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
        TORCH_CHECK(weight.scalar_type() == dtype, "expected scalar type ", dtype, " but found ", weight.scalar_type());
      });
    }
  }

  void run(const c10::OperatorHandle& op, Stack& stack, c10::Device gpu, c10::Stream stream) const {
    const Launch launch;
    Disguise disguise;
    for (const Plan::Argument& argument : plan_->arguments) {
      c10::IValue& value = torch::jit::peek(stack, argument.position, plan_->argument_count);
      if (argument.kind == Plan::Kind::kGenerator) {
        value = draw_from(value.isNone() ? at::Generator() : value.toGenerator());
      } else if (value.isDevice() && value.toDevice().is_cuda()) {
        value = c10::Device(c10::kCPU);
      }
      for_each_tensor(value, [&](const Tensor& tensor) { disguise.add_argument(tensor, argument.written); });
    }
    disguise.put_on();
    const bool outer = std::exchange(disguised, true);
    const auto restore = c10::make_scope_exit([&] { disguised = outer; });
    try {
      op.redispatchBoxed(c10::DispatchKeySet(cpu_key_), &stack);
    } catch (const c10::Error& error) {
      translate(op.operator_name().name, error.msg());
      throw;
    }
    for (const Tensor& tensor : disguise.written()) {
      disguise.add_result(tensor, gpu);
    }
    for (const c10::IValue& result : torch::jit::last(stack, plan_->result_count)) {
      for_each_tensor(result, [&](const Tensor& tensor) {
        round_differently(op.operator_name().name, tensor);
        disguise.add_result(tensor, gpu);
      });
    }
    enqueue(op.operator_name().name, stream, disguise.uses());
  }

  // A GPU finds bad values only as it runs.
  static void translate(const std::string& name, const std::string& message) {
    constexpr std::string_view kShortage = "you tried to allocate ";
    if (const size_t found = message.find(kShortage); found != std::string::npos) {
      raise_out_of_memory(std::stoull(message.substr(found + kShortage.size())));
    }
    const bool reads_values = mentions_any(name, {"index", "gather", "scatter", "take", "put", "nll_loss", "embedding",
                                                  "multinomial", "binary_cross_entropy", "_assert_async"});
    if (reads_values && !message.starts_with("Dimension") &&
        (name == "aten::_assert_async" ||
         mentions_any(message, {"out of bounds", "out of range", "out of DATA bounds", "between 0 and 1"}))) {
      fail_device_assertion(name);
    }
  }

  DispatchKey cpu_key_;
  bool checks_devices_;
  std::once_flag planned_;
  std::unique_ptr<Plan> plan_;
};

// The CPU's kernel on the CUDA tensors themselves. It changes metadata, grows a storage or calls other operators.
class PortableKernel final : public c10::OperatorKernel {
 public:
  explicit PortableKernel(DispatchKey cpu_key) : cpu_key_(cpu_key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const c10::IValue& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
    const c10::OptionalDeviceGuard guard(first.isTensor() ? std::optional(first.toTensor().device()) : std::nullopt);
    const Launch launch;
    op.redispatchBoxed(c10::DispatchKeySet(cpu_key_), stack);
  }

 private:
  DispatchKey cpu_key_;
};

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> device, std::optional<bool> /*pin_memory*/,
             std::optional<at::MemoryFormat> memory_format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kCUDA), c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), memory_format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> /*pin_memory*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kCUDA),
                                           c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

void rms_norm(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& input, c10::IntArrayRef shape,
                                             const Tensor& rstd, const std::optional<Tensor>& weight,
                                             std::array<bool, 2> wanted) {
  const Tensor scale = rstd.reshape({-1, 1});
  const auto rows = [&](const Tensor& tensor) {
    return tensor.reshape({-1, c10::multiply_integers(shape)}).to(at::kFloat);
  };
  const Tensor y = rows(input).mul(scale);
  const Tensor dy = weight && weight->defined() ? rows(grad).mul(rows(*weight)) : rows(grad);
  const Tensor dx = dy.sub(y.mul(dy.mul(y).mean(1, /*keepdim=*/true))).mul(scale);
  return {wanted[0] ? dx.reshape(input.sizes()).to(input.scalar_type()) : Tensor(),
          wanted[1] ? rows(grad).mul(y).sum(0).reshape(shape).to(input.scalar_type()) : Tensor()};
}

// Composite operators that reach a device through tables that a CPU build has no room in, or that CUDA has fused.
bool runs_whole(const std::string& name, const Declaration& declaration) {
  const Names names = {"aten::copy_", "aten::convolution",    "aten::_convolution", "aten::convolution_backward",
                       "aten::mode",  "aten::conj_physical_", "aten::linalg_lstsq"};
  return std::ranges::count(names, name) > 0 ||
         (declaration.has("CUDA") && declaration.has("CompositeExplicitAutograd"));
}

void install(torch::Library& library, const c10::OperatorHandle& op, const Kind* kind, const Declaration& own,
             const Declaration& delegate) {
  const auto key = [&](c10::BackendComponent backend) {
    return c10::toRuntimePerBackendFunctionalityKey(kind != nullptr ? kind->functionality : DispatchKey::Dense,
                                                    backend);
  };
  const DispatchKey cpu_key = key(c10::BackendComponent::CPUBit);
  const DispatchKey cuda_key = key(c10::BackendComponent::CUDABit);
  const auto declares = [&](DispatchKey each) {
    return own.has(c10::toString(each)) || delegate.has(c10::toString(each));
  };
  const std::string& name = op.operator_name().name;
  const bool whole = kind == nullptr ? runs_whole(name, own) : kind == &kQuantized && name == "aten::copy_";
  if (op.hasKernelForDispatchKey(cuda_key) ||
      (!whole && (!op.hasKernelForDispatchKey(cpu_key) || (declares(cpu_key) && !declares(cuda_key))))) {
    return;
  }
  const bool portable =
      is_view(op) || (kind != nullptr ? std::ranges::count(kind->portable, name) > 0
                                      : name == "aten::resize_" || name == "aten::is_set_to" ||
                                            (name == "aten::set_" && op.schema().arguments().size() > 1));
  auto kernel = portable ? torch::CppFunction::makeFromBoxedFunctor(std::make_unique<PortableKernel>(cpu_key))
                         : torch::CppFunction::makeFromBoxedFunctor(
                               std::make_unique<Kernel>(cpu_key, own.checks_devices && delegate.checks_devices));
  library.impl(c10::toString(op.operator_name()).c_str(), torch::dispatch(cuda_key, std::move(kernel)));
}

TORCH_LIBRARY_FRAGMENT(aten, m) {
  m.impl("empty.memory_format", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty)));
  m.impl("empty_strided", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty_strided)));
  m.impl("_fused_rms_norm", torch::dispatch(DispatchKey::CUDA, torch::CppFunction::makeFromBoxedFunction<&rms_norm>()));
  m.impl("_fused_rms_norm_backward", torch::dispatch(DispatchKey::CUDA, TORCH_FN(rms_norm_backward)));
  auto declarations = read_declarations();
  for (const c10::OperatorHandle& op : all_operators()) {
    if (op.operator_name().name.starts_with("aten::")) {
      const Declaration& own = declarations[c10::toString(op.operator_name())];
      const Declaration& delegate = declarations[own.delegate];
      install(m, op, nullptr, own, delegate);
      for (const Kind* kind : kKinds) {
        install(m, op, kind, own, delegate);
      }
    }
  }
}

}  // namespace
}  // namespace torch_npu::simulated_gpu
