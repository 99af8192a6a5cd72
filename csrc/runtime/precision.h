// Whether the program lets the chip round the fp32 operands of products to HF32. The defaults are the chip's.
#pragma once

#include <atomic>

namespace torch_npu {

inline std::atomic<bool> matmul_allows_hf32{false};
inline std::atomic<bool> convolution_allows_hf32{true};

}  // namespace torch_npu
