// Online softmax: each row keeps the largest score so far, and its sums relative to that. A block of keys is widened
// once for a block of rows, and each strip of those goes from scores to values without leaving the first-level cache.
#include "kernels/cpu/attention_core.h"

namespace torch_npu::kernels {
namespace {

// At a head size of 128, a block's keys and values take 200 KiB of the second-level cache, and its rows as much.
constexpr int64_t kKeys = 192;
constexpr int64_t kRows = 192;

struct Workspace {
  Panel<> queries;  // [kRows, key_size]
  Panel<> keys;     // right: [key_size, kKeys]
  Panel<> values;   // right: [kKeys, value_size]
  Panel<> weights;  // [kTileRows, kKeys]
  Panel<> sums;     // [kRows, value_size]
};

struct Running {
  float largest = kMinusInfinity;
  float total = 0;
};

// Turns a row of products into weights, and rescales what the row has summed so far to match them.
template <class T>
NPU_INLINE void soften(const Scores<T> scores, const Dropout dropout, int64_t first_key, int64_t count, float* weights,
                       Running& running, float* sums, int64_t value_size) {
  Vec largest = splat(running.largest);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = scores(i);
    store(weights + i, score);
    largest = larger(score, largest);
  }
  const float peak = largest_lane(largest);
  const float shift = peak == kMinusInfinity ? 0 : peak;
  Vec total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec each = weight(load(weights + i) - shift);
    total += each;
    store(weights + i, dropout.apply(each, first_key + i));
  }
  if (first_key > 0 && peak != running.largest) {
    const Vec fade = weight(splat(running.largest - shift));
    running.total *= fade[0];
    for (int64_t i = 0; i < value_size; i += kLanes) {
      store(sums + i, load(sums + i) * fade);
    }
  }
  running = {peak, running.total + sum_lanes(total)};
}

template <class T>
void attend(const Attention& task, const KeyHead<T> head, int64_t first, int64_t rows, const Workspace space) {
  const AttentionInputs& in = task.in;
  Running running[kRows];
  head.widen_rows(in.query, first, rows, in.key_size, space.queries);
  const int64_t visible = head.visible_keys(first + rows - 1);
  for (int64_t key = 0; key < visible; key += kKeys) {
    const int64_t keys = smaller(kKeys, visible - key);
    widen_right(head.matrix(in.key, /*transposed=*/true), {0, in.key_size, key, keys}, space.keys);
    widen_right(head.matrix(in.value, /*transposed=*/false), {key, keys, 0, in.value_size}, space.values);
    for (int64_t top = 0; top < rows; top += kTileRows) {
      const int64_t height = smaller(kTileRows, rows - top);
      const int64_t count = smaller(keys, head.visible_keys(first + top + height - 1) - key);
      if (count <= 0) {
        continue;
      }
      multiply_strip(space.queries.from(top), space.keys, {height, count, in.key_size}, space.weights, false);
      for (int64_t row = top; row < top + height; ++row) {
        float* weights = space.weights.row(row - top);
        soften(head.scores(first + row, key, count, weights), Dropout(in, head.flat_index(first + row)), key, count,
               weights, running[row], space.sums.row(row), in.value_size);
      }
      multiply_strip(space.weights, space.values, {height, in.value_size, count}, space.sums.from(top), key > 0);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const auto [largest, total] = running[row];
    round_row(head.query_row(task.out, first + row), space.sums.row(row), in.value_size, total == 0 ? 0 : 1 / total);
    task.logsumexp[head.flat_index(first + row)] = total == 0 ? 0 : largest + __builtin_logf(total);
  }
}

}  // namespace

template <>
void run<kIsa>(const Attention& task) {
  const AttentionInputs& in = task.in;
  const int64_t total_rows = in.queries * in.group;
  const int64_t blocks = divide_up(total_rows, kRows);
  const int64_t rows = smaller(total_rows, round_up(divide_up(total_rows, blocks), kTileRows));
  const int64_t keys = smaller(kKeys, in.keys);
  const int64_t items = in.batch * in.kv_heads * blocks;
  const auto queries = PerThreadPanel::by_rows(items, rows, in.key_size);
  const auto key_panel = PerThreadPanel::by_columns(items, in.key_size, keys);
  const auto value_panel = PerThreadPanel::by_columns(items, keys, in.value_size);
  const auto weights = PerThreadPanel::by_rows(items, kTileRows, keys);
  const auto sums = PerThreadPanel::by_rows(items, rows, in.value_size);
  const int64_t cost = (rows + kProductsPerElement) * in.keys * (in.key_size + in.value_size) / kProductsPerElement;
  with_element_type(in.dtype, [&]<class T>(T) {
    parallel_for(items, cost, [&](int64_t begin, int64_t end) {
      const Workspace space{queries.mine(), key_panel.mine(), value_panel.mine(), weights.mine(), sums.mine()};
      for (int64_t item = begin; item < end; ++item) {
        // Causal rows cost more the later they are, so blocks are taken from both ends in turn.
        const int64_t turn = item % blocks;
        const int64_t first = (turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2) * rows;
        attend(task, KeyHead<T>(in, item / blocks), first, smaller(rows, total_rows - first), space);
      }
    });
  });
}

}  // namespace torch_npu::kernels
