#pragma once

#include "kernels/launch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace torch_npu::kernels {

// Whether the processor has VNNI at the width of the active instruction set.
inline bool has_vnni() {
#ifdef __x86_64__
  static const bool found = [] {
    unsigned eax = 0;
    unsigned ecx = 0;
    unsigned unused = 0;
    // AVX-512 VNNI is bit 11 of ECX in leaf 7, and AVX-VNNI is bit 4 of EAX in its subleaf 1.
    const bool wide = active_isa() == Isa::kAvx512;
    __get_cpuid_count(7, wide ? 0 : 1, &eax, &unused, &ecx, &unused);
    return active_isa() != Isa::kBaseline && ((wide ? ecx >> 11U : eax >> 4U) & 1U) != 0;
  }();
  return found;
#else
  return false;
#endif
}

}  // namespace torch_npu::kernels
