# Compiles csrc/kernels/cpu once for each instruction set. csrc/kernels/launch.cpp picks one at load.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/csrc/kernels/cpu/*.cpp)

# An instrumented variant takes minutes to compile, so the quick sanitized build has only the one that runs here.
set(native_isa Baseline)
if(NPU_SANITIZE STREQUAL "kernels")
  file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
  if(cpu_flags MATCHES " avx512vl")
    set(native_isa Avx512)
  elseif(cpu_flags MATCHES " avx2")
    set(native_isa Avx2)
  endif()
endif()

function(add_kernel_variant isa)
  if(NPU_SANITIZE STREQUAL "kernels" AND NOT isa STREQUAL native_isa)
    set(sanitizers "")
  endif()
  # At -O3, GCC 12's AddressSanitizer takes the initialisation of a local in an unrolled loop for a use after scope.
  if(sanitizers)
    set(optimization ${sanitizers})
  else()
    set(optimization -O3)
  endif()
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE NPU_ISA=k${isa})
  target_compile_options(kernels_${isa} PRIVATE ${optimization} -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_C PRIVATE kernels_${isa})
endfunction()

# Narrowest first: where variants emit the same inline library function, the linker keeps the first copy.
add_kernel_variant(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_variant(Avx2 -mavx2 -mfma -mf16c)
  add_kernel_variant(Avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()
