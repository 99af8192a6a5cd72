// What the forward and backward passes of attention share: the rows of one key head, what they see, and their scores.
// Element types are looked at only where a row is read or written, so everything between is compiled once, for floats.
#pragma once

#include "kernels/attention.h"
#include "kernels/cpu/attention_dropout.h"
#include "kernels/cpu/gemm_core.h"
#include "kernels/cpu/integers.h"
#include "kernels/cpu/math.h"

namespace torch_npu::kernels {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

// A softmax weight. Negligible ones become 0, since subnormal numbers would slow the products that follow.
NPU_INLINE Vec weight(Vec shifted_score) {
  constexpr float kNegligible = -60;
  return shifted_score < kNegligible ? Vec{} : exp_nonpositive(at_least(shifted_score, kNegligible));
}

NPU_INLINE int64_t element_bytes(Dtype dtype) { return dtype == Dtype::kFloat ? 4 : 2; }

NPU_INLINE bool is_quantized(const Cache& cache) { return cache.scale.heads.data != nullptr; }

NPU_INLINE int64_t element_bytes(const AttentionInputs& in, const Cache& cache) {
  return is_quantized(cache) ? 1 : element_bytes(in.dtype);
}

// The keys [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Span operator&(Span other) const { return {larger(begin, other.begin), smaller(end, other.end)}; }

  // Removes up to `count` keys from the front, and returns them.
  Span take(int64_t count) {
    const int64_t first = begin;
    begin = smaller(begin + count, end);
    return {first, begin};
  }

  // The smallest that covers both.
  Span operator|(Span other) const {
    return other.empty() ? *this : empty() ? other : Span{smaller(begin, other.begin), larger(end, other.end)};
  }

  // The part of `block` to multiply for these keys: it starts on one of the block's tiles.
  Span tiles_of(Span block) const {
    const Span common = *this & block;
    return common.empty() ? Span{} : Span{common.begin - (common.begin - block.begin) % kTileColumns, common.end};
  }
};

// One query of one head. The pointers are to what it has for key 0, or null.
struct Row {
  Span seen;  // it sees no key outside these
  const void* bias;
  const uint8_t* hidden;
  uint64_t first_score;
};

inline Span seen_by(const Row* rows, int64_t count) {
  Span all;
  for (int64_t i = 0; i < count; ++i) {
    all = all | rows[i].seen;
  }
  return all;
}

// Narrows a row to the keys from the first to the last that its mask shows, and drops a mask that hides none of those.
// A causal, windowed or padding mask then costs no more than the band that it spells out.
inline void apply_mask(Row& row) {
  const auto hides_eight = [&](int64_t key) {
    constexpr uint64_t kOnes = 0x0101010101010101U;
    uint64_t word = 0;
    std::memcpy(&word, row.hidden + key, sizeof(word));
    return ((word - kOnes) & ~word & kOnes << 7U) == 0;  // no byte is zero
  };
  auto [begin, end] = row.seen;
  while (begin < end && row.hidden[begin] != 0) {
    begin += end - begin >= 8 && hides_eight(begin) ? 8 : 1;
  }
  while (begin < end && row.hidden[end - 1] != 0) {
    end -= end - begin >= 8 && hides_eight(end - 8) ? 8 : 1;
  }
  uint8_t holes = 0;
  for (int64_t key = begin; key < end; ++key) {
    holes |= row.hidden[key];
  }
  row.seen = {begin, end};
  row.hidden = holes != 0 ? row.hidden : nullptr;
}

// Turns a row's products with the keys of `columns` into scores. Lanes past the end become minus infinity too.
NPU_INLINE void finish_scores(const AttentionInputs& in, const Row& row, const Span columns, float* __restrict scores) {
  const Span common = row.seen & columns;
  const Span seen = common.empty() ? Span{} : Span{common.begin - columns.begin, common.end - columns.begin};
  for (int64_t i = 0; i < seen.begin; ++i) {
    scores[i] = kMinusInfinity;
  }
  for (int64_t i = seen.end; i < round_up(columns.size(), kLanes); ++i) {
    scores[i] = kMinusInfinity;
  }
  if (row.bias != nullptr && !seen.empty()) {
    with_element_type(in.bias_dtype, [&]<class T>(T) {
      const auto add = [factor = in.bias_scale](Vec score, Vec bias) { return score + factor * bias; };
      float* from = scores + seen.begin;
      map(seen.size(), Output<float>(from, 0), add, from, static_cast<const T*>(row.bias) + common.begin);
    });
  }
  if (row.hidden != nullptr) {
    const uint8_t* __restrict hidden = row.hidden + columns.begin;
    for (int64_t i = seen.begin; i < seen.end; ++i) {
      scores[i] = hidden[i] != 0 ? kMinusInfinity : scores[i];
    }
  }
}

// Fills whole vectors of `to`.
inline void widen_row(Dtype dtype, const void* from, int64_t size, float factor, float* to) {
  with_element_type(dtype, [=]<class T>(T) {
    for_each_vector(size, [=](int64_t i, int64_t count) {
      store(to + i, keep_first(load(static_cast<const T*>(from) + i, count) * factor, count));
    });
  });
}

inline void round_row(Dtype dtype, const float* from, int64_t size, float factor, void* to) {
  with_element_type(dtype, [=]<class T>(T) {
    for_each_vector(size, [=](int64_t i, int64_t n) { store(static_cast<T*>(to) + i, load(from + i) * factor, n); });
  });
}

template <class Void>
NPU_INLINE Void* locate(const Heads<Void>& heads, int64_t bytes, int64_t batch, int64_t head, int64_t position) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(heads.data) +
         bytes * (batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride);
}

// One key and value head of one sequence. The queries of all the heads that share it are its rows, ordered by
// position, so that a block of keys is read once for them all.
class KeyHead {
 public:
  KeyHead(const AttentionInputs& in, int64_t batch, int64_t head, uint64_t first_score)
      : in_(in), sequence_(in.sequences[batch]), batch_(batch), head_(head), first_score_(first_score) {}

  KeyHead later(int64_t heads) const { return {in_, batch_, head_ + heads, first_score_}; }

  int64_t rows() const { return sequence_.queries * in_.group; }
  int64_t keys() const { return sequence_.keys; }
  int64_t query_head(int64_t row) const { return head_ * in_.group + row % in_.group; }

  // The start of `row` in a tensor with a head for each query head.
  template <class Void>
  Void* query_row(const Heads<Void>& heads, Dtype dtype, int64_t row) const {
    return locate(heads, element_bytes(dtype), batch_, query_head(row), sequence_.first_query + row / in_.group);
  }

  // The start of `key` in a tensor that is not paged.
  template <class Void>
  Void* key_row(const Heads<Void>& heads, Dtype dtype, int64_t key) const {
    return locate(heads, element_bytes(dtype), batch_, head_, sequence_.first_key + key);
  }

  // Where `row` has key 0 in the bias, or in its gradient.
  template <class Void>
  Void* bias_row(const Heads<Void>& heads, Dtype dtype, int64_t row) const {
    const int64_t query = row / in_.group;
    return in_.bias_by_diagonal
               ? score_row(heads, element_bytes(dtype), row, 0, sequence_.queries - 1 - query)
               : score_row(heads, element_bytes(dtype), row, sequence_.mask_row + query, sequence_.mask_column);
  }

  Row describe(int64_t row) const {
    const int64_t query = row / in_.group;
    const Span band{query + sequence_.lowest_diagonal,
                    larger(query + sequence_.highest_diagonal + 1, sequence_.prefix)};
    const auto earlier_rows = static_cast<uint64_t>(query_head(row) * sequence_.queries + query);
    Row result{band & Span{0, keys()}, nullptr, nullptr, first_score_ + earlier_rows * static_cast<uint64_t>(keys())};
    if (in_.bias.data != nullptr) {
      result.bias = bias_row(in_.bias, in_.bias_dtype, row);
    }
    if (in_.hidden.data != nullptr) {
      result.hidden =
          static_cast<const uint8_t*>(score_row(in_.hidden, 1, row, sequence_.mask_row + query, sequence_.mask_column));
      apply_mask(result);
    }
    return result;
  }

  // The starts of some keys or values, wherever their pages lie.
  void find(const Cache& cache, const Span keys, const void** starts) const {
    const int64_t bytes = element_bytes(in_, cache);
    const Pages& pages = in_.pages;
    for (int64_t done = 0; done < keys.size();) {
      int64_t position = sequence_.first_key + keys.begin + done;
      int64_t batch = batch_;
      int64_t end = keys.size();
      if (pages.table != nullptr) {
        batch = pages.table[batch_ * pages.width + position / pages.size];
        position %= pages.size;
        end = smaller(end, done + pages.size - position);
      }
      for (; done < end; ++done, ++position) {
        starts[done] = locate(cache.heads, bytes, batch, head_, position);
      }
    }
  }

  // Writes some keys or values as rows of floats, from `column` on and padded with zeros to whole vectors.
  [[gnu::noinline, gnu::flatten]] void widen(const Cache& cache, const Span keys, Panel<> to,
                                             int64_t column = 0) const {
    constexpr int64_t kBatch = 64;
    constexpr int64_t kAhead = 8;
    const void* starts[kBatch + kAhead];
    for (int64_t first = keys.begin; first < keys.end; first += kBatch) {
      const Span found{first, smaller(keys.end, first + kBatch + kAhead)};
      find(cache, found, starts);
      for (int64_t i = 0; i < smaller(kBatch, found.size()); ++i) {
        const int64_t ahead = static_cast<const char*>(starts[smaller(i + kAhead, found.size() - 1)]) -
                              static_cast<const char*>(starts[i]);
        widen_one(cache, first + i, starts[i], ahead, to.row(first - keys.begin + i) + column);
      }
    }
  }

  // The same for the one at `start`. It fetches the row that is `ahead` bytes further on.
  [[gnu::noinline, gnu::flatten]] void widen_one(const Cache& cache, int64_t key, const void* start, int64_t ahead,
                                                 float* to) const {
    for (int64_t line = 0; line < cache.size * element_bytes(in_, cache); line += 64) {
      prefetch_ahead(start, ahead + line);
    }
    if (is_quantized(cache)) {
      dequantize(cache, key, static_cast<const int8_t*>(start), to);
    } else {
      widen_row(in_.dtype, start, cache.size, 1, to);
    }
  }

 private:
  template <class Void>
  Void* score_row(const Heads<Void>& heads, int64_t bytes, int64_t row, int64_t line, int64_t column) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return static_cast<Byte*>(locate(heads, bytes, batch_, query_head(row), line)) + bytes * column;
  }

  NPU_INLINE void dequantize(const Cache& cache, int64_t key, const int8_t* from, float* to) const {
    static constexpr float kZero = 0;
    // Calls body with a function from a position in the row to the factors there.
    const auto with_reader = [&](const Factors& factors, const auto& body) {
      const bool present = factors.heads.data != nullptr;
      const auto* start = present ? static_cast<const float*>(key_row(factors.heads, Dtype::kFloat, key)) : &kZero;
      if (factors.per_element) {
        body([start](int64_t i, int64_t count) { return load(start + i, count); });
      } else {
        body([all = splat(*start)](int64_t /*i*/, int64_t /*count*/) { return all; });
      }
    };
    with_reader(cache.scale, [&](const auto scale) {
      with_reader(cache.offset, [&](const auto offset) {
        for_each_vector(cache.size, [=](int64_t i, int64_t count) {
          const Vec real = (to_floats(load_int8(from + i, count)) + offset(i, count)) * scale(i, count);
          store(to + i, count == kLanes ? real : keep_first(real, count));
        });
      });
    });
  }

  const AttentionInputs& in_;
  const Sequence& sequence_;
  int64_t batch_;
  int64_t head_;
  uint64_t first_score_;
};

// How a sequence is cut into items of work.
struct Cut {
  int64_t heads;  // key heads in an item
  int64_t parts;  // items for those heads
};

template <class Cutter>
class Items {
 public:
  Items(const AttentionInputs& in, Cutter cut) : in_(in), cut_(cut) {
    double products = 0;
    for (const Sequence* each = in.sequences; each < in.sequences + in.batch; ++each) {
      count += items_of(*each);
      most_rows = larger(most_rows, each->queries * in.group);
      most_keys = larger(most_keys, each->keys);
      products += static_cast<double>(each->queries * in.group + kProductsPerElement) * static_cast<double>(each->keys);
    }
    const double elements = products * static_cast<double>(in.kv_heads * (in.key.size + in.value.size));
    cost_ = static_cast<int64_t>(smaller<double>(kGrain, elements / kProductsPerElement / larger<double>(count, 1)));
  }

  // Calls body(first head, heads, part) for each. Costs differ widely, so a thread takes the next when it is free.
  template <class Body>
  void for_each(const Body& body) const {
    int64_t next = 0;
    parallel_for(count, cost_, [&](int64_t /*begin*/, int64_t /*end*/) {
      int64_t batch = 0;
      int64_t first_item = 0;
      uint64_t first_score = 0;
      for (int64_t item = 0; (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;) {
        for (; item >= first_item + items_of(in_.sequences[batch]); ++batch) {
          const Sequence& passed = in_.sequences[batch];
          first_item += items_of(passed);
          first_score += static_cast<uint64_t>(in_.kv_heads * in_.group * passed.queries) * passed.keys;
        }
        const auto [heads, parts] = cut_(in_.sequences[batch]);
        const int64_t head = (item - first_item) / parts * heads;
        body(KeyHead(in_, batch, head, first_score), smaller(heads, in_.kv_heads - head), (item - first_item) % parts);
      }
    });
  }

  int64_t count = 0;
  int64_t most_rows = 0;
  int64_t most_keys = 1;

 private:
  int64_t items_of(const Sequence& sequence) const {
    const auto [heads, parts] = cut_(sequence);
    return divide_up(in_.kv_heads, heads) * parts;
  }

  const AttentionInputs& in_;
  Cutter cut_;
  int64_t cost_;
};

// Panels of one shape, one for each thread that works on `items`.
class PerThreadPanel {
 public:
  // A left panel or sums, [rows, columns].
  static PerThreadPanel by_rows(int64_t items, int64_t rows, int64_t columns) {
    return {items, larger<int64_t>(rows, 1), padded_stride(columns)};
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

inline void clear(Panel<> panel, int64_t rows) { std::memset(panel.data, 0, rows * panel.stride * sizeof(float)); }

// Rearranges [rows, columns] floats into the right operand of a product, as they are or transposed.
inline void pack_right(Panel<> from, int64_t rows, int64_t columns, bool transposed, Panel<> to) {
  const int64_t padded = round_up(columns, kLanes);
  widen_right(from.matrix(transposed), transposed ? Block{0, columns, 0, rows} : Block{0, rows, 0, padded}, to);
}

// A right panel without its first rows.
inline Panel<> deeper(Panel<> right, int64_t rows) { return {right.data + rows * kTileColumns, right.stride}; }

}  // namespace
}  // namespace torch_npu::kernels
