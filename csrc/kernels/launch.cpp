#include "kernels/launch.h"

#include <algorithm>

#include "runtime/settings.h"

namespace torch_npu::kernels {

const char* isa_name(Isa isa) { return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline"; }

Isa widest_isa() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    return avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

// Other values are left to PyTorch, which warns about those that it does not know.
Isa active_isa() {
  static const Isa active = [] {
    const std::string wanted = fold_setting(read_setting("ATEN_CPU_CAPABILITY").value_or(""));
    return std::min(widest_isa(), wanted == "default" ? Isa::kBaseline : wanted == "avx2" ? Isa::kAvx2 : Isa::kAvx512);
  }();
  return active;
}

}  // namespace torch_npu::kernels
