// The attention core. ops/attention/core.h gives the mathematics, and checks what is taken on trust here.
#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// One entry of the batch: a range of the queries, a range of the keys, and which of those see each other.
struct Sequence {
  static constexpr int64_t kUnbounded = uint64_t{1} << 48U;

  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;

  // Counted from those firsts, query i sees key j if  i + lowest_diagonal <= j < max(i + highest_diagonal + 1, prefix).
  int64_t lowest_diagonal = -kUnbounded;
  int64_t highest_diagonal = kUnbounded;
  int64_t prefix = 0;

  // Where the score of query 0 and key 0 lies in the bias and the mask.
  int64_t mask_row = 0;
  int64_t mask_column = 0;
};

// [batch, heads, positions, size], with a contiguous last dimension. Its data is null if it is absent.
template <class Void>
struct Heads {
  Void* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t position_stride;
};

// Floats that multiply or shift int8 elements: one for each of a position's elements, or one for them all.
struct Factors {
  Heads<const void> heads;
  bool per_element;
};

// Keys or values. If they are paged, the batch of `heads` is the pages; that of the factors never is.
struct Cache {
  Heads<const void> heads;
  int64_t size;
  Factors scale;  // if present, the elements are int8
  Factors offset;
};

struct Pages {
  const int32_t* table;  // [batch, width], or null
  int64_t width;
  int64_t size;
};

struct Dropout {
  float keep;  // from 0 to 1
  uint64_t seed;
  const uint8_t* bits;  // if not null, they decide, and the seed is unused
};

// Head counts and sizes are at least 1, except key_tail's.
struct AttentionInputs {
  Dtype dtype;
  int64_t batch;
  const Sequence* sequences;
  int64_t kv_heads;
  int64_t group;  // query heads for each key and value head
  Heads<const void> query;
  Cache key;
  Cache key_tail;
  Cache value;
  Pages pages;
  Heads<const void> bias;  // [batch, heads, queries, keys]
  Dtype bias_dtype;
  bool bias_by_diagonal;
  float bias_scale;
  Heads<const void> hidden;  // bytes, likewise
  const float* sinks;        // [heads], or null
  float scale;
  Dropout dropout;
};

struct Attention {
  AttentionInputs in;
  Heads<void> out;
  Dtype out_dtype;
  Heads<void> max;  // floats, of size 1
  Heads<void> sum;
};

// Keys and values are neither paged nor int8, and have no tail.
struct AttentionBackward {
  AttentionInputs in;
  Heads<const void> out;
  Heads<const void> max;
  Heads<const void> sum;
  Heads<const void> grad;
  Heads<void> dquery;
  Heads<void> dkey;
  Heads<void> dvalue;
  Heads<void> dbias;  // floats, added to
};

// The bits that Dropout's seed stands for: bit i % 8 of byte i / 8 is set if score i is kept.
struct DropoutBits {
  Dropout dropout;
  uint8_t* bits;
  int64_t bytes;
};

}  // namespace torch_npu::kernels
