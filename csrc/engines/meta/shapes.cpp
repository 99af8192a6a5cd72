#include "engines/meta/shapes.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DefaultDtype.h>

#include <unordered_map>

#include "engines/meta/contents.h"
#include "engines/meta/missing_kernels.h"
#include "runtime/caching_allocator.h"
#include "runtime/fork_safe.h"

namespace torch_npu::meta {
namespace {

constexpr c10::DispatchKey kMeta = c10::DispatchKey::Meta;

c10::Storage meta_storage(size_t bytes, c10::DataPtr data) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetAllocator(c10::kMeta), /*resizable=*/true};
}

c10::DataPtr workspace(size_t bytes) { return caching_allocator().workspace(engine().workspace_device(), bytes); }

bool is_small(const Tensor& tensor) { return tensor.numel() <= 1 << 16; }

// An Ascend operator, but for those that would ask their peers.
bool has_limits(const Call& call) {
  const c10::FunctionSchema& schema = call.op().schema();
  return (schema.name().starts_with("npu::") || schema.name().starts_with("atb::")) &&
         call.op().hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
         !schema.argumentIndexWithName("hcom") && !schema.argumentIndexWithName("group_ep");
}

// Such as slots, a block table or a list of groups, if their values are exact.
bool holds_known_indices(const Operand& operand) {
  const Tensor& tensor = operand.tensor;
  return !operand.written && (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong) &&
         is_small(tensor) && is_exact(tensor);
}

// All that the shapes of a call, or its refusal, can depend on, as bytes.
class Signature {
 public:
  explicit Signature(const Call& call)
      : complete_(call.name() == "aten::index" || !call.op().hasTag(at::Tag::dynamic_output_shape)) {
    add(call.plan().number);
    add(c10::get_default_dtype_as_scalartype());
    std::ranges::for_each(call.arguments(), [&](const c10::IValue& value) { add_value(value); });
    const bool reads_indices = has_limits(call);
    for (const Operand& operand : call.operands()) {
      const bool on_host = operand.tensor.is_cpu() && operand.tensor.dim() > 0 && call.name() != "aten::copy_";
      if (on_host && !is_small(operand.tensor)) {
        complete_ = false;
      } else if (on_host || (reads_indices && holds_known_indices(operand))) {
        const Tensor values = stand_in(operand.tensor).contiguous();
        add(operand.position);
        add(std::hash<std::string_view>()({static_cast<const char*>(values.const_data_ptr()), values.nbytes()}));
      }
    }
  }

  bool is_complete() const { return complete_; }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class Plain>
  void add(const Plain& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  void add_tensor(const Tensor& tensor) {
    add(tensor.key_set().raw_repr());
    add(tensor.scalar_type());
    add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    add(tensor.storage_offset());
    add(tensor.dim());
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      add(std::array{tensor.size(dim), tensor.stride(dim)});
    }
  }

  void add_value(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      add('t');
      add_tensor(value.toTensor());
    } else if (value.isInt()) {
      add('i');
      add(value.toInt());
    } else if (value.isDouble()) {
      add('d');
      add(value.toDouble());
    } else if (value.isBool()) {
      add(value.toBool() ? 'T' : 'F');
    } else if (value.isString()) {
      add('s');
      add(value.toStringRef().size());
      bytes_ += value.toStringRef();
    } else if (value.isList()) {
      add('l');
      add(value.toListRef().size());
      std::ranges::for_each(value.toListRef(), [&](const c10::IValue& element) { add_value(element); });
    } else {
      add('n');
      complete_ = complete_ && (value.isNone() || value.isTensor() || value.isGenerator() || value.isDevice());
    }
  }

  std::string bytes_;
  bool complete_;
};

// Most of PyTorch's meta kernels are Python, and take a hundred times as long as a look-up. Layers repeat.
class Cache {
 public:
  std::shared_ptr<const Outcome> get(const Call& call, c10::function_ref<Outcome()> compute) {
    const Signature signature(call);
    std::shared_ptr<const Outcome> outcome = signature.is_complete() ? find(signature.bytes()) : nullptr;
    if (outcome == nullptr) {
      outcome = std::make_shared<const Outcome>(compute());
      if (signature.is_complete()) {
        put(signature.bytes(), outcome);
      }
    }
    return outcome;
  }

 private:
  std::shared_ptr<const Outcome> find(const std::string& signature) {
    const std::scoped_lock lock(mutex_);
    const auto entry = outcomes_.find(signature);
    return entry != outcomes_.end() ? entry->second : nullptr;
  }

  void put(const std::string& signature, std::shared_ptr<const Outcome> outcome) {
    const std::scoped_lock lock(mutex_);
    tensors_ += outcome->operands.size() + outcome->results.size();
    if (tensors_ > kMaxTensors) {
      outcomes_.clear();
      tensors_ = 0;
    }
    outcomes_.emplace(signature, std::move(outcome));
  }

  static constexpr size_t kMaxTensors = 200'000;  // of about 400 bytes

  std::mutex& mutex_ = fork_safe_mutex<Cache>();
  std::unordered_map<std::string, std::shared_ptr<const Outcome>> outcomes_;
  size_t tensors_ = 0;
};

// Where the meta kernel is missing or refuses, the CPU's decides on stand-ins, so errors are the CPU engine's too.
Outcome run_kernel(const Call& call) {
  constexpr double kHostElements = 1 << 25;
  const Tensors blanks = call.replacements(
      [](const Operand& operand) { return operand.tensor.is_cpu() ? operand.tensor : blank_like(operand.tensor); });
  try {
    std::optional<Stack> supplied = run_missing_kernel(call.op(), call.arguments_for(kMeta, blanks));
    return outcome_of(blanks, supplied ? std::move(*supplied) : call.run(kMeta, blanks));
  } catch (const std::exception&) {
    if (element_count(blanks) > kHostElements) {
      throw;
    }
  }
  const Tensors on_host = call.replacements([](const Operand& operand) {
    return operand.tensor.is_cpu() || !operand.written ? stand_in(operand.tensor) : stand_in(operand.tensor).clone();
  });
  return outcome_of(on_host, call.run(c10::DispatchKey::CPU, on_host));
}

// A shape function must work on symbolic sizes, so it leaves many checks to the definition. That runs here until it
// needs a value, or ends. Only the operator's own errors, which start with its name, say anything about the call.
void check_limits(const Call& call) {
  const Tensors tensors = call.replacements([](const Operand& operand) {
    if (holds_known_indices(operand)) {
      return stand_in(operand.tensor);
    }
    return operand.tensor.is_cpu() ? operand.tensor : blank_like(operand.tensor);
  });
  try {
    Stack stack = call.arguments_for(kMeta, tensors);
    call.op().callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, stack);
  } catch (const c10::Error& error) {
    if (const std::string& text = error.msg(); text.starts_with("npu_") || text.starts_with("_npu_") ||
                                               text.starts_with(call.name().substr(call.name().find("::") + 2))) {
      throw;
    }
  } catch (const std::exception&) {
    return;  // from a meta kernel in Python
  }
}

void resize(const Tensor& alias, const Tensor& like, bool restrides) {
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  if (alias.sizes() != like.sizes() || restrides) {
    impl.set_sizes_and_strides(like.sizes(), like.strides());
  }
  const c10::Storage& storage = alias.storage();
  if (const size_t bytes = extent_bytes(impl); bytes > storage.nbytes()) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr grown = workspace(bytes);
    move_contents(storage.data_ptr().get(), grown.get());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(bytes);
  }
}

// A meta kernel that is a decomposition may return a view of something larger, where the real one fills a new tensor.
Tensor allocate_like(const Tensor& like) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(like.sizes(), like.itemsize());
  return make_dense_like(meta_storage(bytes, workspace(bytes)), kMeta, like);
}

}  // namespace

Tensor blank_like(const Tensor& tensor) {
  const c10::TensorImpl& source = *tensor.unsafeGetTensorImpl();
  Tensor blank = make_tensor_like(meta_storage(extent_bytes(source), {nullptr, c10::kMeta}), kMeta, source);
  if (source.is_wrapped_number()) {
    blank.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return blank;
}

// The tensors are made anew, since those that Python has seen can be freed only with its lock.
Outcome outcome_of(const Tensors& operands, Stack results) {
  Outcome outcome{Tensors(operands.size()), std::move(results)};
  std::ranges::transform(operands, outcome.operands.begin(), &blank_like);
  for (c10::IValue& result : outcome.results) {
    map_tensors(result, [&](const Tensor& tensor) {
      TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                                  "the meta engine and graphs have only dense tensors, but an operator made ",
                                  tensor.toString());
      const auto same = std::ranges::find_if(operands, [&](const Tensor& operand) { return operand.is_same(tensor); });
      return same != operands.end() ? outcome.operands[same - operands.begin()] : blank_like(tensor);
    });
  }
  return outcome;
}

std::shared_ptr<const Outcome> infer(const Call& call) {
  static auto* const cache = new Cache();
  return cache->get(call, [&] {
    Outcome outcome = run_kernel(call);
    if (has_limits(call)) {
      check_limits(call);
    }
    return outcome;
  });
}

std::shared_ptr<const Outcome> foresee(const Call& call, c10::function_ref<std::optional<Outcome>()> tried) {
  static auto* const cache = new Cache();
  return cache->get(call, [&] {
    std::optional<Outcome> outcome = tried();
    return outcome ? std::move(*outcome) : run_kernel(call);
  });
}

Stack allocate(const Call& call, const Outcome& outcome) {
  const std::vector<Operand>& operands = call.operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].written && !operands[i].tensor.is_cpu()) {
      resize(operands[i].tensor, outcome.operands[i], call.name() == "aten::resize_");
    }
  }
  Stack results = outcome.results;
  for (c10::IValue& result : results) {
    map_tensors(result, [&](const Tensor& blank) {
      const auto same = std::ranges::find_if(outcome.operands, [&](const Tensor& each) { return each.is_same(blank); });
      return same != outcome.operands.end() ? operands[same - outcome.operands.begin()].tensor : allocate_like(blank);
    });
  }
  return results;
}

}  // namespace torch_npu::meta
