# Adds csrc/kernels/cuda, compiled by nvcc or, for NPU_CUDA=simulated, as C++ against the tests' emulation of CUDA.
# No other file's flags depend on NPU_CUDA, so ccache shares them between the three kinds of build.
file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/csrc/kernels/cuda/*.cu)
set_source_files_properties(csrc/kernels/cuda_support.cpp PROPERTIES COMPILE_DEFINITIONS NPU_CUDA
                            SKIP_PRECOMPILE_HEADERS ON)

if(cuda_mode STREQUAL "simulated")
  file(GLOB device_sources CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/tests/simulated_gpu/*.cpp)
  target_sources(_C PRIVATE ${device_sources})
  set_source_files_properties(tests/simulated_gpu/stand_ins.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_DEFINITIONS NPU_SIMULATED_GPU_DIR="${CMAKE_SOURCE_DIR}/tests/simulated_gpu")

  set(emulation ${CMAKE_SOURCE_DIR}/tests/cuda_emulation)
  add_library(kernels_cuda OBJECT ${cuda_sources} ${emulation}/scheduler.cpp)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(kernels_cuda PRIVATE ${emulation})
  # A fortified longjmp refuses to change stacks.
  target_compile_options(kernels_cuda PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing -U_FORTIFY_SOURCE)
  if(NPU_SANITIZE)
    target_compile_options(kernels_cuda PRIVATE ${sanitizers})
  else()
    # A misaligned pack stops the program, as it does on a GPU.
    target_compile_options(kernels_cuda PRIVATE -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  endif()
  target_link_libraries(_C PRIVATE kernels_cuda)
  return()
endif()

file(STRINGS ${torch_root}/version.py torch_cuda REGEX "^cuda[ :]")
if(NOT torch_cuda MATCHES "([0-9]+)\\.[0-9]+")
  message(FATAL_ERROR "NPU_CUDA=ON needs a CUDA build of torch, but the one in ${torch_root} has no CUDA")
endif()
set(torch_cuda ${CMAKE_MATCH_0})
set(torch_cuda_major ${CMAKE_MATCH_1})

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  message(FATAL_ERROR "NPU_CUDA=ON needs CMake 3.25.2 or later for C++20 in CUDA, but this is ${CMAKE_VERSION}")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # NVIDIA's wheels install nvcc beside torch.
  find_program(NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda ${torch_root}/../nvidia/cu${torch_cuda_major}
               PATH_SUFFIXES bin)
  if(NOT NVCC)
    message(FATAL_ERROR "NPU_CUDA=ON needs nvcc, but found none on PATH, in CUDA_HOME or in /usr/local/cuda. "
                        "Install the CUDA ${torch_cuda_major} toolkit, or name the compiler in CUDACXX")
  endif()
  set(CMAKE_CUDA_COMPILER ${NVCC})
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # later GPUs compile the PTX of 90
endif()
enable_language(CUDA)

# The runtime is linked statically and shares only the driver with torch's, so the two may differ. But a newer major
# version would need a newer driver than torch does, and C++20 needs 12.
string(REGEX MATCH "^[0-9]+" nvcc_major ${CMAKE_CUDA_COMPILER_VERSION})
if(nvcc_major LESS 12 OR nvcc_major GREATER torch_cuda_major)
  message(FATAL_ERROR "NPU_CUDA=ON needs nvcc 12 or later, and no later major version than torch's CUDA ${torch_cuda}, "
                      "but ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

add_library(kernels_cuda OBJECT ${cuda_sources})
set_target_properties(kernels_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden)
target_compile_options(kernels_cuda PRIVATE -Xcompiler=-Wall,-Wextra $<$<BOOL:${NPU_WERROR}>:-Werror=all-warnings>)
target_link_libraries(_C PRIVATE kernels_cuda)
set_target_properties(_C PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY Static)
