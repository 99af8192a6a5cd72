// What a call of npu_fusion_attention or its gradient asks for, checked and freed of layouts and sparse modes.
// B is the batch, N the heads, S the tokens of a sequence, T those of all sequences, D a head's size, and H = N * D.
#pragma once

#include "ops/common.h"

namespace torch_npu::ops::attention {

// The arguments that the two operators share. An absent tensor is undefined, and an absent list is empty.
struct Arguments {
  Tensor query;
  Tensor key;
  Tensor value;
  int64_t head_num;
  std::string_view input_layout;
  Tensor pse;
  Tensor padding_mask;
  Tensor atten_mask;
  double scale;
  double keep_prob;
  int64_t pre_tockens;
  int64_t next_tockens;
  at::IntArrayRef prefix;
  at::IntArrayRef actual_seq_qlen;
  at::IntArrayRef actual_seq_kvlen;
  int64_t sparse_mode;
  std::string_view softmax_layout;
  Tensor sink;
  int64_t seed;
  int64_t offset;
};

// Queries and the keys that they attend to: the whole batch, or one sequence of the packed layout TND.
struct Segment {
  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
  int64_t first_score;  // its place among the [B, N, queries, keys] scores of all segments, which dropout numbers

  // Query i sees key j if lowest_diagonal <= j - i <= highest_diagonal, or if j is below its batch entry's prefix.
  int64_t lowest_diagonal;
  int64_t highest_diagonal;
  at::IntArrayRef prefix;
};

class Problem : public Arguments {
 public:
  // Checks everything that can be checked without reading a tensor's values.
  Problem(const char* op, Arguments arguments);

  const char* op() const { return op_; }
  const c10::SymInt& key_heads() const { return key_heads_; }
  c10::SymDimVector output_shape() const;
  c10::SymDimVector statistics_shape() const;

  // A compressed mask only stands for the band that the sparse mode describes. Any other is applied within that band.
  bool has_compressed_mask() const;

  // The number of scores, or 0 if it is symbolic.
  int64_t score_count() const;

  // The rest need concrete sizes. Sequences without queries have no segment.
  std::vector<Segment> segments() const;

  // [B, N, queries, D] and [B, key heads, keys, D] views of tensors that are laid out as query and key are.
  Tensor query_rows(const Tensor& tensor, const Segment& segment) const;
  Tensor key_rows(const Tensor& tensor, const Segment& segment) const;

  // The [B, N, queries, 8] part of softmax_max or softmax_sum. It is a view if the tensor is contiguous.
  Tensor statistics_rows(const Tensor& tensor, const Segment& segment) const;

 private:
  struct Layout;
  static const Layout& find_layout(const char* op, std::string_view name);

  bool packed() const;
  c10::SymInt batch() const;
  c10::SymInt tokens(const Tensor& tensor) const;
  c10::SymDimVector shape(const c10::SymInt& tokens, const c10::SymInt& heads, const c10::SymInt& head_size) const;
  Tensor as_bnsd(const Tensor& tensor, int64_t heads) const;
  void place_band(Segment& segment, bool first, bool last) const;

  void check_operands();
  void check_sequences();
  void check_mask() const;
  void check_prefix() const;
  void check_biases() const;
  void check_broadcasts_to_scores(const char* name, const Tensor& tensor) const;

  const char* op_;
  const Layout* layout_;
  c10::SymInt key_heads_;
  c10::SymInt value_size_;
  size_t sequences_ = 0;  // of TND, without the unused ones at the end
};

}  // namespace torch_npu::ops::attention
