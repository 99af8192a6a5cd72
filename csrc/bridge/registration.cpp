// Which operators cross the bridge.
#include <torch/library.h>

#include <array>
#include <map>

#include "bridge/bridge.h"

namespace torch_npu {
namespace {

// Composite operators that choose a path by device, and would choose one that the engine lacks or a slower one.
// copy_ is here because its own hook, _copy_from, would see conjugate and negative views only as temporary copies.
constexpr std::array<std::string_view, 4> kWholeComposites = {"aten::copy_", "aten::convolution", "aten::_convolution",
                                                              "aten::convolution_backward"};

class BridgeKernel final : public c10::OperatorKernel {
 public:
  explicit BridgeKernel(Plan plan) : plan_(std::move(plan)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    run_on_engine(op, plan_, *stack);
  }

 private:
  Plan plan_;
};

// The CPU's kernels are the list of operators that have no device-independent definition.
bool crosses_bridge(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
    return false;
  }
  if (name.starts_with("npu::")) {
    return op.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  }
  return name.starts_with("aten::") &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || find_replacement(op.schema()).has_value() ||
          (op.operator_name().overload_name.empty() && std::ranges::count(kWholeComposites, name) > 0));
}

// Catches other libraries' operators, such as torchvision's, whenever they are loaded.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(c10::DispatchKey::CPU), "The operator '", op.operator_name(),
                              "' is not implemented on npu");
  run_on_engine(op, Plan(op), *stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

}  // namespace

// The fallback alone is not enough: a composite kernel, which structured operators also have, would win over it.
void register_bridge() {
  // Never destroyed: a library takes its kernels with it.
  static auto* const libraries = new std::map<std::string, torch::Library>();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !crosses_bridge(*op)) {
      continue;
    }
    const std::string space = name.name.substr(0, name.name.find("::"));
    torch::Library& library =
        libraries->try_emplace(space, torch::Library::IMPL, space, c10::DispatchKey::PrivateUse1, __FILE__, __LINE__)
            .first->second;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BridgeKernel>(Plan(*op))));
  }
}

}  // namespace torch_npu
