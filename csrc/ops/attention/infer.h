// What the fused-infer, prompt and incremental operators share: their arguments under one set of names, and the
// translation of those to the core. Upstream's pages call a query of one position decoding, and any other a prompt.
#pragma once

#include <string>

#include "ops/attention/axes.h"
#include "ops/attention/core.h"

namespace torch_npu::ops::attention::infer {

enum class Family { kFused, kFusedV2, kPrompt, kIncremental };

// These two keep the name that the caller knows them by, for errors. Both are empty when absent.
struct Operand : Tensor {
  const char* name = "";
};

struct Lengths {
  std::vector<c10::SymInt> values;
  const char* name = "";
};

// Members that an operator lacks keep these defaults.
struct Arguments {
  const char* op = "";
  Family family = Family::kFused;

  Operand query, key, value;
  Operand query_rope, key_rope;  // MLA: more columns of the queries and keys
  Operand key_prefix, value_prefix;
  Lengths prefix_length;
  std::string layout;
  int64_t heads = 1;
  int64_t kv_heads = 0;
  double scale = 1;

  Lengths query_lengths, key_lengths;
  Operand query_padding, key_padding;
  Operand block_table;
  int64_t block_size = 0;

  Operand bias, mask, sinks;
  int64_t sparse_mode = 0;
  int64_t pre_tokens = Sequence::kUnbounded;
  int64_t next_tokens = Sequence::kUnbounded;
  int64_t inner_precise = 0;

  // An int8 or int4 cache stands for (data + offset) * scale. Each has factors, or the key's are stacked on the
  // value's.
  Operand key_scale, key_offset, value_scale, value_offset, stacked_scale, stacked_offset;
  int64_t key_mode = 0;
  int64_t value_mode = 0;
  int64_t stacked_mode = 0;

  // int8 queries: a scale for each token and head, or one for each of the two products and the weights between them.
  Operand query_scale, score_scale, weight_scale, sum_scale;
  int64_t query_mode = 0;

  Operand out_scale, out_offset;
  std::optional<int64_t> out_dtype;
  bool wants_lse = false;
};

// The checked sizes, with int4 unpacked. For a paged cache, the batch is the pages and the positions are one page's.
struct Geometry {
  Axes in;
  Axes out;
  Extents query;
  Extents value;

  bool packed() const { return in.packed(); }
};

// infer.cpp. `outputs` reads no value, and can do without the key.
std::tuple<Tensor, Tensor> outputs(const Arguments& args);
std::tuple<Tensor, Tensor> attend(const Arguments& args, void (*forward)(const Problem&, const Outputs&));

// infer_sequences.cpp: sets the sequences, the bias and the mask.
void set_sequences(const Arguments& args, const Geometry& geometry, Problem& problem);
int64_t shared_prefix_length(const Arguments& args, const Geometry& geometry);

// infer_operands.cpp: checks a cache's layout, and sets the query, the caches and the pages once there are sequences.
Extents measure_cache(const Arguments& args, const Axes& axes, const Operand& cache);
void set_operands(const Arguments& args, const Geometry& geometry, Problem& problem);

}  // namespace torch_npu::ops::attention::infer
