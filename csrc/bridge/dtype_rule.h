// Runs a call whose dtypes the chip takes and the kernel does not, on converted copies of the engine tensors.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "bridge/dtype_table.h"

namespace torch_npu {

// The dtypes decide before the kernel starts, so it runs once. Calls that the table does not cover reach it untouched.
class DtypeRule {
 public:
  // Null if the chip and the kernel agree about this operator.
  static std::shared_ptr<const DtypeRule> find(const c10::FunctionSchema& schema);

  DtypeRule(const c10::FunctionSchema& schema, const Allowance& allowance);

  bool applies(const c10::IValue* arguments) const;

  // `kernel` replaces the arguments on `stack` by the results.
  void run(const c10::FunctionSchema& schema, torch::jit::Stack& stack, c10::function_ref<void()> kernel) const;

 private:
  struct Operand {
    size_t position;
    bool activation;
  };

  struct Result {
    std::optional<size_t> out;   // the out= argument that receives it
    std::optional<size_t> like;  // the argument whose dtype it takes
    bool holds_values;
    bool stays_wide;
  };

  class Substitutes;

  bool converts_selector(const c10::IValue* arguments) const;
  std::optional<at::ScalarType> promoted_dtype(const c10::IValue* arguments) const;
  std::optional<at::ScalarType> number_beside_bool(const c10::IValue* arguments) const;
  bool kernel_mixes(const c10::IValue* arguments) const;
  at::ScalarType result_dtype(const Result& result, const c10::IValue* arguments, at::ScalarType promoted) const;
  bool takes_outs(const c10::IValue* arguments, at::ScalarType promoted) const;
  std::optional<at::ScalarType> compute_dtype(const c10::IValue* arguments) const;
  c10::SmallVector<at::ScalarType, 3> widen(c10::IValue* arguments, at::ScalarType compute,
                                            Substitutes& substitutes) const;

  const Allowance& allowance_;
  std::vector<Operand> operands_;
  std::vector<Result> results_;
  std::optional<size_t> selector_;
  std::optional<size_t> dtype_;
  std::optional<size_t> half_to_float_;
  std::optional<size_t> input_dtype_;
};

}  // namespace torch_npu
