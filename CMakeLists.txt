cmake_minimum_required(VERSION 3.22)
project(torch_npu LANGUAGES CXX)

set(NPU_SANITIZE "" CACHE STRING "What to build with AddressSanitizer and UBSan: all or kernels")
set(NPU_CUDA OFF CACHE STRING "Whether to build the CUDA engine: OFF, ON, or simulated to test it without a GPU")
option(NPU_WERROR "Treat compiler warnings as errors" OFF)

string(STRIP "${NPU_CUDA}" cuda_mode)
string(TOLOWER "${cuda_mode}" cuda_mode)
if(NOT cuda_mode MATCHES "^(|0|off|no|false|1|on|yes|true|simulated)$")
  message(FATAL_ERROR "NPU_CUDA: expected OFF, ON or simulated, but got '${NPU_CUDA}'")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)  # torch is imported first, so its libraries are already loaded
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG -fno-plt -fno-trapping-math")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The sloppiness lets ccache handle the precompiled header; the base directory lets checkouts share results.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros
      CCACHE_BASEDIR=${CMAKE_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Torch.cmake)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${NPU_WERROR}>:-Werror>>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC spends a tenth of its time collecting garbage, which a few hundred megabytes avoid.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=786432>")
endif()
if(NPU_SANITIZE)
  # Instrumented code sets off -Wmaybe-uninitialized in std::optional.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1
      -Wno-maybe-uninitialized)
  add_link_options(-fsanitize=address,undefined)
  if(NPU_SANITIZE STREQUAL "all")
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  elseif(NPU_SANITIZE STREQUAL "kernels")
    # The arena poisons what kernels must not touch. Other files keep their flags, so ccache already has them.
    set_source_files_properties(csrc/runtime/arena.cpp PROPERTIES COMPILE_OPTIONS "${sanitizers}"
                                SKIP_PRECOMPILE_HEADERS ON)
  else()
    message(FATAL_ERROR "NPU_SANITIZE: expected all or kernels, but got '${NPU_SANITIZE}'")
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/kernels/cpu/")
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_link_libraries(_C PRIVATE torch::torch)
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT NPU_SANITIZE STREQUAL "all")
  # A small operator's time goes to dozens of short calls between these files, so they are optimised as one.
  set(per_call ${sources})
  list(FILTER per_call INCLUDE REGEX
       "/(bridge|aliases|alias_pool|engine_memory|observer|storage|format|caching_allocator|cpu_engine|engine|device|stream|checker|findings|operator_rules|operator_uses|races|sites)\\.cpp$")
  set_source_files_properties(${per_call} PROPERTIES COMPILE_OPTIONS -flto)
  target_link_options(_C PRIVATE -flto=auto)
endif()
include(cmake/Unity.cmake)
include(cmake/Kernels.cmake)
if(cuda_mode)
  include(cmake/Cuda.cmake)
endif()

install(TARGETS _C DESTINATION torch_npu)
file(CONFIGURE OUTPUT _build_info.py
     CONTENT "VERSION = \"@SKBUILD_PROJECT_VERSION_FULL@\"\nTORCH_RELEASE = \"@TORCH_RELEASE@\"\n" @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/_build_info.py DESTINATION torch_npu)
install(FILES src/_torch_npu_autoload.py src/_torch_npu_pytest.py DESTINATION .)
