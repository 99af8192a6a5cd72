// The engines that TORCH_NPU_ENGINE chooses among. Each is made at most once.
#pragma once

#include <string>

#include "runtime/engine.h"
#include "runtime/generator.h"

namespace torch_npu {

// The name of the running engine, or else of the one that would start now.
std::string chosen_engine();
Engine* make_engine();

Engine* make_cpu_engine();
Engine* make_cuda_engine();
Engine* make_meta_engine();

}  // namespace torch_npu
