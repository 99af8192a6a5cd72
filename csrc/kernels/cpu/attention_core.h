// What the forward and backward passes of attention share: the rows of one key head, and their scores.
#pragma once

#include "kernels/attention.h"
#include "kernels/cpu/gemm_core.h"
#include "kernels/cpu/math.h"

namespace torch_npu::kernels {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

// A softmax weight. Negligible ones become 0, since subnormal numbers would slow the products that follow.
NPU_INLINE Vec weight(Vec shifted_score) {
  constexpr float kNegligible = -60;
  return shifted_score < kNegligible ? Vec{} : exp_nonpositive(larger(splat(kNegligible), shifted_score));
}

// Chris Wellons's lowbias32.
template <class Word>
NPU_INLINE Word mix(Word x) {
  x = (x ^ x >> 16U) * 0x7feb352dU;
  x = (x ^ x >> 15U) * 0x846ca68bU;
  return x ^ x >> 16U;
}

// Dropout stores no mask. Whether it keeps a weight is a hash of the seed and the weight's place, which
// ops/attention/attention.cpp restates.
class Dropout {
 public:
  Dropout(const AttentionInputs& in, uint64_t row)
      : first_(mix(mix(static_cast<uint32_t>(row)) ^ static_cast<uint32_t>(in.seed))),
        second_(mix(first_ ^ static_cast<uint32_t>(row >> 32U) ^ static_cast<uint32_t>(in.seed >> 32U))),
        threshold_(static_cast<int32_t>(in.dropout * 0x1p24F)),
        gain_(in.dropout < 1 ? 1 / (1 - in.dropout) : 0) {}

  NPU_INLINE Vec apply(Vec weights, int64_t key) const {
    if (threshold_ == 0) {
      return weights;
    }
    const Bits hash = mix(mix((bit_cast<Bits>(lane_numbers()) + static_cast<uint32_t>(key)) ^ first_) ^ second_);
    return bit_cast<Ints>(hash >> 8U) >= threshold_ ? weights * gain_ : Vec{};
  }

 private:
  uint32_t first_;
  uint32_t second_;
  int32_t threshold_;
  float gain_;
};

// The scores of one query against the keys from `first_key` on.
template <class T>
struct Scores {
  const float* products;
  const T* bias;
  const float* float_bias;
  float scale;
  int64_t visible;  // how many of those keys the query may attend to, which can be negative

  // Reads whole vectors of products. Hidden keys, and lanes past the end, score minus infinity.
  NPU_INLINE Vec operator()(int64_t i) const {
    if (i >= visible) {
      return splat(kMinusInfinity);
    }
    const int64_t count = smaller(visible - i, kLanes);
    Vec scores = load(products + i) * scale;
    if (bias != nullptr) {
      scores += load(bias + i, count);
    } else if (float_bias != nullptr) {
      scores += load(float_bias + i, count);
    }
    return count == kLanes ? scores : keep_first(scores, count, splat(kMinusInfinity));
  }
};

// One key and value head of one batch entry. The queries of all the heads that share it are its rows, ordered by
// position, so that a block of keys is widened once for them all.
template <class T>
class KeyHead {
 public:
  KeyHead(const AttentionInputs& in, int64_t index)
      : in_(in), batch_(index / in.kv_heads), head_(index % in.kv_heads) {}

  // The start of `row` in a tensor with a head for each query head.
  template <class Element = T, class Void>
  auto* query_row(const Heads<Void>& heads, int64_t row) const {
    return at<Element>(heads, head_ * in_.group + row % in_.group, row / in_.group);
  }

  template <class Void>
  auto* key_row(const Heads<Void>& heads, int64_t key) const {
    return at<T>(heads, head_, key);
  }

  // [keys, size], or if `transposed` [size, keys].
  Lines<T> matrix(const Heads<const void>& heads, bool transposed) const {
    return {{key_row(heads, 0), transposed, 0, heads.position_stride}, 0};
  }

  // The place of `row` in [batch, heads, queries].
  int64_t flat_index(int64_t row) const {
    return ((batch_ * in_.kv_heads + head_) * in_.group + row % in_.group) * in_.queries + row / in_.group;
  }

  // It never falls from one row to the next.
  int64_t visible_keys(int64_t row) const { return in_.causal ? smaller(in_.keys, row / in_.group + 1) : in_.keys; }

  Scores<T> scores(int64_t row, int64_t first_key, int64_t count, const float* products) const {
    const bool biased = in_.bias.data != nullptr;
    return {products, biased && !in_.float_bias ? query_row(in_.bias, row) + first_key : nullptr,
            biased && in_.float_bias ? query_row<float>(in_.bias, row) + first_key : nullptr, in_.scale,
            smaller(count, visible_keys(row) - first_key)};
  }

  void widen_rows(const Heads<const void>& heads, int64_t first, int64_t rows, int64_t size, Panel<> panel) const {
    for (int64_t row = 0; row < rows; ++row) {
      const T* from = query_row(heads, first + row);
      for_each_vector(size, [&](int64_t i, int64_t count) { store(panel.row(row) + i, load(from + i, count)); });
    }
  }

 private:
  template <class Element, class Void>
  auto* at(const Heads<Void>& heads, int64_t head, int64_t position) const {
    using Pointer = std::conditional_t<std::is_const_v<Void>, const Element*, Element*>;
    return static_cast<Pointer>(heads.data) + batch_ * heads.batch_stride + head * heads.head_stride +
           position * heads.position_stride;
  }

  const AttentionInputs& in_;
  int64_t batch_;
  int64_t head_;
};

// Panels of one shape, one for each thread of a parallel_for over `items`.
class PerThreadPanel {
 public:
  // A left panel or sums, [rows, columns].
  static PerThreadPanel by_rows(int64_t items, int64_t rows, int64_t columns) {
    return {items, rows, padded_stride(columns)};
  }

  // A right panel, [depth, columns].
  static PerThreadPanel by_columns(int64_t items, int64_t depth, int64_t columns) {
    return {items, round_up(columns, kTileColumns), depth + 1};
  }

  Panel<> mine() const { return {floats_.mine(), stride_}; }

 private:
  PerThreadPanel(int64_t items, int64_t lines, int64_t stride) : floats_(items, lines * stride), stride_(stride) {}

  PerThread<float> floats_;
  int64_t stride_;
};

template <class T>
NPU_INLINE void round_row(T* to, const float* sums, int64_t size, float factor) {
  for_each_vector(size, [=](int64_t i, int64_t count) { store(to + i, load(sums + i) * factor, count); });
}

}  // namespace
}  // namespace torch_npu::kernels
