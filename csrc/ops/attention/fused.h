// PyTorch's CUDA attention kernels behind one interface. Tensors are [B, heads, positions, size], with any strides and
// head sizes: what a kernel cannot read where it lies is padded or copied. No dimension is empty.
#pragma once

#include "ops/common.h"

namespace torch_npu::ops::attention::fused {

enum class Kernel : uint8_t {
  kFlash,      // any window, no bias. It needs flash_takes
  kEfficient,  // float32 too, a bias, and no window but a causal one. Packed sequences have no gradient
  kCudnn,      // only where prefers_cudnn says so
};

// How many keys a query sees on each side of the diagonal that ends in the bottom right corner.
struct Window {
  static constexpr int64_t kAll = -1;

  int64_t left = kAll;
  int64_t right = kAll;
  bool from_top_left = false;  // the diagonal starts in that corner instead; for flash the scores must then be square
};

// Sequences that follow each other in a batch of 1. None is empty.
struct Packing {
  Tensor starts{};  // int32 [sequences + 1]; undefined if each entry of the batch is one sequence
  int64_t longest = 0;
};

struct Call {
  Kernel kernel;
  Tensor query;
  Tensor key;
  Tensor value;
  double scale;
  Window window{};
  Tensor bias{};  // of the query's dtype; broadcasts to the scores. Not with packing
  Packing queries{};
  Packing keys{};
  Tensor pages{};  // int32 [sequences, width], if reads_pages. Key and value are then [pages, heads, page size, size]

  // Each kernel makes a mask of its own from the seed.
  double dropout = 0;
  int64_t seed = 0;
};

// A row whose bias hides every key gives zeros in both.
struct Results {
  Tensor out;
  Tensor logsumexp;  // float32 [B, heads, positions]; undefined with pages
};

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// The efficient kernel multiplies scores by log2(e), so a bias below this hides a key as minus infinity does.
constexpr double kLowestBias = -2.3586576e38;

// Whether the GPU has the kernels, and the efficient one takes these operands.
bool takes(const Tensor& query, const Tensor& value, double scale);

bool flash_takes(at::ScalarType dtype, int64_t key_size, int64_t value_size, bool dropout);

// Whether flash can use this paged cache where it lies.
bool reads_pages(const Tensor& cache);

// Whether PyTorch would give this call for flash to cuDNN, as it does on Hopper and Blackwell.
bool prefers_cudnn(const Call& call);

Results forward(const Call& call);

// Weights are exp(score - saved.logsumexp), so plus infinity there marks a row that takes no part.
Gradients backward(const Call& call, const Results& saved, const Tensor& grad);

}  // namespace torch_npu::ops::attention::fused
