#include "engines/engines.h"

#include "runtime/settings.h"

namespace torch_npu {

std::string chosen_engine() {
  if (engine_state() != EngineState::kNotStarted) {
    return engine().name();
  }
  const std::string given = read_setting("TORCH_NPU_ENGINE").value_or("cpu");
  std::string name = fold_setting(given);
  TORCH_CHECK_VALUE(name == "cpu" || name == "cuda" || name == "meta",
                    "TORCH_NPU_ENGINE: expected cpu, cuda or meta, but got '", given, "'");
  return name;
}

Engine* make_engine() {
  const std::string name = chosen_engine();
  return name == "cuda" ? make_cuda_engine() : name == "meta" ? make_meta_engine() : make_cpu_engine();
}

}  // namespace torch_npu
