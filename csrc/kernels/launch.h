// Run-time choice between the instruction-set variants of a kernel.
//
// A kernel is a plain struct of pointers and sizes, its task. Each file of kernels/cpu is compiled once per
// instruction set and specialises `run` for its tasks. Those files never see PyTorch's headers.
#pragma once

#include <cstdint>

namespace torch_npu::kernels {

// The baseline is SSE2 on x86-64 and NEON on aarch64.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

enum class Dtype : uint8_t { kFloat, kHalf, kBFloat16 };

const char* isa_name(Isa isa);
Isa widest_isa();

// The widest that the machine has, unless ATEN_CPU_CAPABILITY asks for less.
Isa active_isa();

// What decides whether PyTorch's own products are the faster ones.
struct Processor {
  bool amd;
  bool bf16_products;  // AVX-512 BF16, which every processor with AMX has too
  bool fp16_products;  // AMX-FP16
};

// Instructions that ATEN_CPU_CAPABILITY rules out count as missing.
const Processor& processor();

template <Isa kVariant, class Task>
void run(const Task& task);

template <class Task>
void launch(const Task& task) {
#ifdef __x86_64__
  if (active_isa() == Isa::kAvx512) {
    return run<Isa::kAvx512>(task);
  }
  if (active_isa() == Isa::kAvx2) {
    return run<Isa::kAvx2>(task);
  }
#endif
  run<Isa::kBaseline>(task);
}

}  // namespace torch_npu::kernels
