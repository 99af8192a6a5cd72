# Defines torch::torch and TORCH_RELEASE from the torch that Python would import.
# PyTorch's own CMake package is avoided: with a CUDA build of torch it demands the CUDA toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "
from importlib import metadata, util
print(util.find_spec('torch').submodule_search_locations[0], metadata.version('torch').partition('+')[0], sep=';')"
  OUTPUT_VARIABLE torch_info OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "PyTorch is not installed for ${Python_EXECUTABLE}")
endif()
list(GET torch_info 0 torch_root)
list(GET torch_info 1 TORCH_RELEASE)
if(TORCH_RELEASE VERSION_LESS 2.11)
  message(FATAL_ERROR "torch_npu needs PyTorch 2.11 or later, but found ${TORCH_RELEASE}")
endif()

add_library(torch::torch INTERFACE IMPORTED)
target_include_directories(torch::torch SYSTEM INTERFACE ${torch_root}/include)
target_compile_definitions(torch::torch INTERFACE AT_PER_OPERATOR_HEADERS TORCH_ASSERT_ONLY_METHOD_OPERATORS)
target_link_libraries(torch::torch INTERFACE
  ${torch_root}/lib/libc10.so ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libtorch_python.so)

# at::parallel_for is an inline OpenMP region: without the flag it would silently run on one thread.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Not linked, so that the calls go to the libgomp that torch ships and there is one thread pool.
  target_compile_options(torch::torch INTERFACE -fopenmp)
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(torch::torch INTERFACE OpenMP::OpenMP_CXX)
endif()
