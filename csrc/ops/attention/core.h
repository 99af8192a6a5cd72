// The attention that every operator of the family reduces to. For each sequence and head:
//   s = scale * query @ key^T + bias_scale * bias, and minus infinity where a key is hidden
//   max = rowmax(s),  sum = rowsum(exp(s - max)),  out = dropout(exp(s - max) / sum) @ value
// A head's sink is one more score in each of its rows, with a value of 0. A row that sees nothing gives out = 0,
// max = -inf and sum = 0. Memory is linear in the lengths, and tiles that the band or the mask hides are skipped.
//
// An operator turns its layouts into views and its modes into sequences. Tensors are [B, heads, positions, size], with
// any strides. Sequence b uses batch entry b, so packed tokens [T, N, D] are expanded to [B, N, T, D], outputs too.
#pragma once

#include <vector>

#include "kernels/attention.h"
#include "ops/common.h"

namespace torch_npu::ops::attention {

using kernels::Sequence;

// Keys or values. They have the query's dtype, or are int8 and stand for (data + offset) * scale.
struct Cache {
  Tensor data;      // [B, key heads, positions, size], or if paged [pages, key heads, page size, size]
  Tensor scale{};   // broadcasts to [B, key heads, positions, size], paged or not
  Tensor offset{};  // likewise; optional
};

// Scores are numbered through [heads, queries, keys] of one sequence after another.
struct Dropout {
  double keep = 1;
  uint64_t seed = 0;
  Tensor bits{};  // uint8, in place of the seed: bit i % 8 of byte i / 8 is set if score i is kept
};

// Optional tensors are undefined when absent. Each function below checks shapes, dtypes, and that every sequence, page
// and mask position lies inside its tensor, before it writes anything.
struct Problem {
  const char* op;  // for errors
  Tensor query;    // [B, N, positions, size of key and key_tail together]
  Cache key;
  Cache value;
  std::vector<Sequence> sequences;  // B of them
  double scale = 1;

  Tensor key_tail{};  // more columns of each key, such as MLA's rotary part: laid out like key.data, in query's dtype
  Tensor pages{};     // integers [B, width]: position p is row p % page size of page pages[b, p / page size]

  // These broadcast to [B, N, rows, columns]. Query i and key j read [b, n, mask_row + i, mask_column + j].
  Tensor hidden{};  // bool, uint8 or int8: nonzero hides a key, besides those outside the band
  Tensor bias{};
  double bias_scale = 1;

  // For ALiBi and its like, the bias is one row instead, read at [b, n, 0, queries - 1 - i + j].
  bool bias_by_diagonal = false;

  Tensor sinks{};  // [N]
  Dropout dropout{};
};

// Views that the caller allocates. Rows that belong to no sequence are not written.
struct Outputs {
  Tensor out;    // [B, N, positions, value size], of the query's dtype or the compute dtype
  Tensor max{};  // [B, N, positions, 1], of the compute dtype; optional
  Tensor sum{};  // likewise

  // Only max + log(sum) will be used, so max need not be the largest score. That saves a GPU its second pass.
  bool any_max = false;
};

// Sequences must not share queries or keys. Rows that belong to no sequence are not written.
struct Gradients {
  Tensor query;
  Tensor key;
  Tensor value;

  // Optional, of the compute dtype, and added to. The bias's has its last two sizes, after a full B and N.
  Tensor bias{};
  Tensor sinks{};
};

// The plain ones are ATen operations, which serve every engine and can be differentiated. The tuned ones use the
// kernels of the tensors' device, CPU or CUDA, and hand what those lack, such as float64, to the plain ones.
void forward_plain(const Problem& problem, const Outputs& outputs);
void forward_tuned(const Problem& problem, const Outputs& outputs);

// `saved` is taken as given, since ring attention passes the values of the whole ring. Without a sum, max is the
// logsumexp. Caches are neither paged nor int8, and have no tail.
void backward_plain(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients);
void backward_tuned(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients);

// Fills contiguous uint8 `bits` with the mask that the seed stands for.
void dropout_bits_plain(const Dropout& dropout, const Tensor& bits);
void dropout_bits_tuned(const Dropout& dropout, const Tensor& bits);

}  // namespace torch_npu::ops::attention
