# Compiles csrc/kernels/cpu once for each instruction set. csrc/kernels/launch.cpp picks one at load.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/csrc/kernels/cpu/*.cpp)

function(add_kernel_variant isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE NPU_ISA=k${isa})
  target_compile_options(kernels_${isa} PRIVATE
    -O3 ${sanitizers} -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_C PRIVATE kernels_${isa})
endfunction()

# Narrowest first: where variants emit the same inline library function, the linker keeps the first copy.
add_kernel_variant(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_variant(Avx2 -mavx2 -mfma -mf16c)
  add_kernel_variant(Avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()
