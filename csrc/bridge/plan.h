// What the bridge needs to know about an operator, worked out once from its schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <vector>

namespace torch_npu {

// The operator of ours that runs instead of PyTorch's on this device: `_npu_aten::name` replaces `aten::name`, its
// in-place form and its out= overloads. It is the functional form, so it takes fewer arguments than the last.
std::optional<c10::OperatorHandle> find_replacement(const c10::FunctionSchema& schema);

// Batch norms update their running statistics without saying so in their schemas.
bool is_written(const c10::Argument& argument);

// Whether the type is of this kind, or is a list or an optional of it.
bool holds(const c10::TypePtr& type, c10::TypeKind kind);

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      visit(value.toTensor());
    }
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (element.isTensor() && element.toTensor().defined()) {
        visit(element.toTensor());
      }
    }
  }
}

// Lists are rebuilt, since the caller may still hold them.
template <class Map>
void map_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      value = map(std::move(value.toTensor()));
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) {
      mapped.push_back(element.isTensor() && element.toTensor().defined() ? map(element.toTensor()) : element);
    }
    value = mapped;
  }
}

class DtypeRule;

struct Plan {
  enum class Kind : uint8_t { kTensors, kGenerator, kDevice };

  struct Argument {
    size_t position;
    Kind kind;
    bool written;
    bool any_device;  // may be on the host, or on another npu, whatever its shape
  };

  explicit Plan(const c10::OperatorHandle& op);

  std::vector<Argument> arguments;  // only those that the bridge touches; written ones first
  size_t number;                    // small, and shared by all plans of one schema, for observers to index by
  size_t argument_count;
  size_t result_count;
  std::shared_ptr<const DtypeRule> rule;  // null unless the chip takes dtypes that the kernel refuses
  bool reads_memory;                      // false for resize_, the one way to use a tensor whose storage was freed
  std::optional<c10::OperatorHandle> replacement;
  std::optional<size_t> right_matrix;  // of a product, which can read FRACTAL_NZ in place
  c10::DispatchKeySet kind;  // selects the engine's sparse, quantized or nested kernel; empty for the dense one
};

}  // namespace torch_npu
