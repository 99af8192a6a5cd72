// As much of CUDA as csrc/kernels/cuda uses, for a C++ compiler. A launch runs to its end on the calling thread, and
// device memory is the simulated GPU's.
#pragma once

#include <math.h>  // with its overloads in the global namespace, as CUDA has them

#include <bit>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include "../simulated_gpu/launch.h"
#include "scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // one block runs at a time

using cuda_emulation::blockDim;
using cuda_emulation::blockIdx;
using cuda_emulation::dim3;
using cuda_emulation::gridDim;
using cuda_emulation::threadIdx;

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

inline void __syncthreads() { cuda_emulation::wait_for_block(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = cuda_emulation::exchange_in_warp(mask, bits, lane_mask);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline void __syncwarp() { cuda_emulation::exchange_in_warp(0xffffffffU, 0, 0); }

// Another thread may run before each atomic, so that sequences of them interleave.
template <class T, class Update>
T atomic_update(T* address, const Update& update) {
  cuda_emulation::let_others_run();
  const T old = *address;
  *address = update(old);
  return old;
}

template <class T>
T atomicAdd(T* address, T value) {
  return atomic_update(address, [=](T old) { return old + value; });
}

template <class T>
T atomicMax(T* address, T value) {
  return atomic_update(address, [=](T old) { return old > value ? old : value; });
}

template <class T>
T atomicCAS(T* address, T expected, T value) {
  return atomic_update(address, [=](T old) { return old == expected ? value : old; });
}

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<uint64_t>(__uint128_t{a} * b >> 64U); }

inline int __float2int_rn(float value) {
  if (isnan(value)) {
    return 0;
  }
  return value >= 0x1p31F ? INT_MAX : value <= -0x1p31F ? INT_MIN : static_cast<int>(nearbyintf(value));
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
constexpr unsigned cudaEventDisableTiming = 2;
constexpr unsigned cudaHostAllocPortable = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const torch_npu::simulated_gpu::Launch access;
  const std::tuple<Parameters...> parameters(arguments...);
  const auto thread = [&] { std::apply(kernel, parameters); };
  const auto call = [](const void* context) { (*static_cast<decltype(&thread)>(context))(); };
  return cuda_emulation::run_grid(config->gridDim, config->blockDim, call, &thread) ? cudaSuccess
                                                                                    : cudaErrorInvalidConfiguration;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid configuration argument"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// Few, so that tests of a modest size make threads loop.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  *value = 2;
  return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = std::malloc(bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  const torch_npu::simulated_gpu::Launch access;
  std::memset(to, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                                   cudaStream_t /*stream*/) {
  const torch_npu::simulated_gpu::Launch access;
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* /*event*/, unsigned /*flags*/) { return cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*stream*/) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }
