// Attention for training: the core's mathematics, with the chip's layouts for its results.
#pragma once

#include "ops/attention/fusion_attention_problem.h"

namespace torch_npu::ops::fusion_attention {

struct Results {
  Tensor out;
  Tensor softmax_max;
  Tensor softmax_sum;
};

// Those of absent arguments are undefined.
struct Gradients {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor pse;
  Tensor query_rope;
  Tensor key_rope;
  Tensor sink;
};

Results forward(const Problem& problem, Path path);

// Ring attention passes the results of the whole ring, so `saved` is not recomputed.
Gradients backward(const Problem& problem, const Results& saved, const Tensor& dy, bool of_pse, Path path);

// The core's dropout for a state of the chip's generator.
attention::Dropout seeded_dropout(double keep, int64_t seed, int64_t offset);

}  // namespace torch_npu::ops::fusion_attention
