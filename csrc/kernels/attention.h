#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// [batch, heads, positions, size], with a contiguous last dimension.
template <class Void>
struct Heads {
  Void* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t position_stride;
};

// out = dropout(softmax(scale * query @ key^T + bias)) @ value, in memory linear in the lengths. A query that may
// attend to nothing gives zeros, and a logsumexp of 0. Every size is at least 1.
struct AttentionInputs {
  Dtype dtype;
  int64_t batch;
  int64_t kv_heads;
  int64_t group;  // query heads for each key and value head
  int64_t queries;
  int64_t keys;
  int64_t key_size;
  int64_t value_size;
  Heads<const void> query;
  Heads<const void> key;
  Heads<const void> value;
  Heads<const void> bias;  // [batch, heads, queries, keys], of `dtype` or float; its data may be null
  bool float_bias;
  bool causal;  // query i attends to the keys up to i
  float scale;
  float dropout;  // from 0 to 1
  uint64_t seed;
};

struct Attention {
  AttentionInputs in;
  Heads<void> out;
  float* logsumexp;  // contiguous [batch, heads, queries]
};

struct AttentionBackward {
  AttentionInputs in;
  Heads<const void> out;
  const float* logsumexp;
  Heads<const void> grad;
  Heads<void> dquery;
  Heads<void> dkey;
  Heads<void> dvalue;
};

}  // namespace torch_npu::kernels
