// One operator call on the meta engine, which may be run again on other tensors.
#pragma once

#include <vector>

#include "bridge/plan.h"
#include "formats/storage.h"
#include "runtime/engine.h"

namespace torch_npu::meta {

using at::Tensor;
using torch::jit::Stack;
using Tensors = std::vector<Tensor>;

// An alias, or a tensor on the host.
struct Operand {
  Tensor tensor;
  size_t position;
  bool written;
};

class Call {
 public:
  explicit Call(const EngineCall& call) : call_(call), arguments_(torch::jit::pop(call.stack, plan().argument_count)) {
    for (const Plan::Argument& argument : plan().arguments) {
      for_each_tensor(arguments_[argument.position], [&](const Tensor& tensor) {
        operands_.push_back({tensor, argument.position, argument.written});
      });
    }
  }

  const c10::OperatorHandle& op() const { return call_.op; }
  const Plan& plan() const { return call_.plan; }
  const std::string& name() const { return op().schema().name(); }
  const Stack& arguments() const { return arguments_; }
  const std::vector<Operand>& operands() const { return operands_; }

  bool is_among(std::initializer_list<std::string_view> names) const { return std::ranges::count(names, name()) > 0; }

  // What `make` gives for each operand.
  template <class Make>
  Tensors replacements(const Make& make) const {
    Tensors tensors(operands_.size());
    std::ranges::transform(operands_, tensors.begin(), make);
    return tensors;
  }

  // The arguments, with `tensors` in place of the operands, for a kernel of the CPU or of the meta device.
  Stack arguments_for(c10::DispatchKey key, const Tensors& tensors) const {
    Stack stack = arguments_;
    auto next = tensors.begin();
    for (const Plan::Argument& argument : plan().arguments) {
      c10::IValue& value = stack[argument.position];
      map_tensors(value, [&](const Tensor& /*operand*/) { return *next++; });
      if (value.isDevice() && key == c10::DispatchKey::CPU) {
        value = c10::Device(c10::kCPU);
      } else if (value.isGenerator() && key == c10::DispatchKey::Meta) {
        value = c10::IValue();  // some meta kernels refuse one
      }
    }
    return stack;
  }

  Stack run(c10::DispatchKey key, Stack arguments) const {
    call_.kernel(arguments, key);
    return arguments;
  }

  Stack run(c10::DispatchKey key, const Tensors& tensors) const { return run(key, arguments_for(key, tensors)); }

 private:
  const EngineCall& call_;
  Stack arguments_;
  std::vector<Operand> operands_;
};

inline Tensors tensors_in(const Stack& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

// As a double, since expanded views can have more elements than an integer counts.
inline double element_count(const Tensors& tensors) {
  double count = 0;
  for (const Tensor& tensor : tensors) {
    count += static_cast<double>(tensor.numel());
  }
  return count;
}

}  // namespace torch_npu::meta
