#include "kernels/launch.h"

#include <algorithm>

#include "runtime/settings.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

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

const Processor& processor() {
  static const Processor found = []() -> Processor {
#ifdef __x86_64__
    // Older compilers have no name for AMX-FP16. Both are bits of EAX in leaf 7, subleaf 1.
    unsigned features = 0;
    if (unsigned unused = 0; active_isa() == Isa::kAvx512) {
      __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    }
    return {__builtin_cpu_is("amd") != 0 && active_isa() != Isa::kBaseline, (features >> 5U & 1U) != 0,
            (features >> 21U & 1U) != 0};
#else
    return {};
#endif
  }();
  return found;
}

}  // namespace torch_npu::kernels
