// The forms that npu_fusion_attention's position encoding takes, each as a bias for the core.
#pragma once

#include "ops/attention/fusion_attention_problem.h"

namespace torch_npu::ops::fusion_attention {

class Pse {
 public:
  // Checks pse's shape. It keeps references to both arguments.
  Pse(const Problem& problem, const std::vector<Sequence>& sequences);

  void add_to(attention::Problem& core) const;

  // pse's gradient, given that of the core's bias.
  Tensor gradient(const Tensor& dbias) const;

 private:
  enum class Form : uint8_t {
    kDense,       // broadcasts to [B, N, queries, keys]
    kPacked,      // a vector, which holds [N, queries, keys] for one sequence of TND after another
    kPackedRows,  // likewise, but [N, 1, keys]
    kAlibi,       // [B or 1, N, 1024, keys]: the last rows of a causal bias that depends on j - i alone
    kSlopes,      // [B, N] or [N]
  };

  Form find_form() const;
  void check_alibi() const;
  void check_slopes() const;

  Tensor bias() const;
  Tensor used_batch(const Tensor& tensor) const;
  Tensor diagonals(int64_t shift, int64_t later_shift) const;
  Tensor alibi_columns() const;
  Tensor distances() const;
  void for_each_block(const Tensor& packed, const Tensor& padded, void (*visit)(const Tensor&, const Tensor&)) const;

  const Problem& problem_;
  const std::vector<Sequence>& sequences_;
  int64_t most_queries_ = 0;
  int64_t most_keys_ = 0;
  Form form_ = Form::kDense;
};

}  // namespace torch_npu::ops::fusion_attention
