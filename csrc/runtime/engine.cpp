#include "runtime/engine.h"

#include "runtime/cpu_engine.h"
#include "runtime/settings.h"

namespace torch_npu {
namespace {

Engine* make_engine() {
  const std::string name = read_setting("TORCH_NPU_ENGINE").value_or("cpu");
  const std::string folded = fold_setting(name);
  TORCH_CHECK_NOT_IMPLEMENTED(folded != "cuda" && folded != "meta", "TORCH_NPU_ENGINE: the ", folded,
                              " engine is not implemented; only cpu is");
  TORCH_CHECK_VALUE(folded == "cpu", "TORCH_NPU_ENGINE: expected cpu, but got '", name, "'");
  return make_cpu_engine();
}

}  // namespace

Engine& engine() {
  // Never destroyed: tensors are still freed while the process exits.
  static Engine* const instance = make_engine();
  return *instance;
}

}  // namespace torch_npu
