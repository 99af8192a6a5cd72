// Registers an operator. It is written once, against engine tensors, and the bridge brings it to the device.
//
//   const auto registered = Operator("npu::name(...) -> ...").shapes<outputs>().plain<plain>().cpu<tuned>().done();
//
// `_npu_aten::name` with ATen's schema replaces `aten::name` on the device, and keeps ATen's gradient.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

#include "ops/gradient.h"

namespace torch_npu::ops {

class Operator {
 public:
  explicit Operator(const std::string& schema);

  // Checks the arguments and returns uninitialised outputs. Sizes are symbolic, and no value is read.
  template <auto kFunction>
  Operator& shapes() {
    return implement(c10::DispatchKey::Meta, torch::CppFunction(TORCH_FN(kFunction)));
  }

  // The definition in ATen operations: it serves every engine, and is the yardstick of the tuned kernel.
  template <auto kFunction>
  Operator& plain() {
    return implement(c10::DispatchKey::CompositeExplicitAutograd, torch::CppFunction(TORCH_FN(kFunction)));
  }

  template <auto kFunction>
  Operator& cpu() {
    return implement(c10::DispatchKey::CPU, torch::CppFunction(TORCH_FN(kFunction)));
  }

  // It is registered only in a build with the CUDA engine.
  template <auto kFunction>
  Operator& cuda() {
    return implement(c10::DispatchKey::CUDA, torch::CppFunction(TORCH_FN(kFunction)));
  }

  // Completes the operator. Without a gradient, a backward pass through it raises.
  bool done();
  bool done(Gradient gradient);
  bool done_choosing(GradientChoice choose);

 private:
  Operator& implement(c10::DispatchKey key, torch::CppFunction function);

  std::string name_;
};

// Replaces an ATen operator, such as at::_ops::mm, on the CPU engine alone. ATen's is the definition.
template <class Aten, auto kTuned>
bool tune_aten() {
  return Operator(c10::str("_npu_aten::", Aten::schema_str))
      .shapes<Aten::call>()
      .template plain<Aten::call>()
      .template cpu<kTuned>()
      .done();
}

// For an operator that is defined elsewhere.
bool register_gradient(const std::string& name, Gradient gradient);

bool has_gradient(const std::string& name);

// A typed handle, through which gradients call other operators from the top of the dispatcher.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace torch_npu::ops
