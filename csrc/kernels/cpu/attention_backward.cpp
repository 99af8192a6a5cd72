// The weights P are recomputed, a block at a time, from the saved statistics. With D for dropout and dO for grad:
//   dS = P * (D(dO @ V^T) - rowsum(dO * O)),  dV = D(P)^T @ dO,  dK = scale * dS^T @ Q,  dQ = scale * dS @ K
// One thread does a whole key head, so no sum is shared and the result is deterministic.
#include "kernels/cpu/attention_core.h"

namespace torch_npu::kernels {
namespace {

// Each of the two phases of a block then works in about 300 KiB, at a head size of 128.
constexpr int64_t kKeys = 96;
constexpr int64_t kRows = 96;

// A block of rows in both the forms that its products need.
struct BothSides {
  Panel<> left;
  Panel<> right;
};

// P = exp(s - shift) * factor, and delta = rowsum(dO * O).
struct Statistics {
  float shift;
  float factor;
  float delta;
};

struct Workspace {
  BothSides queries;          // [kRows, key size], times the scale
  BothSides grads;            // [kRows, value size]
  Panel<> keys;               // right: [kKeys, key size]
  Panel<> transposed_keys;    // right: [key size, kKeys]
  Panel<> transposed_values;  // right: [value size, kKeys]
  Panel<> weights;            // [kRows, kKeys]: D(P)
  Panel<> slopes;             // [kRows, kKeys]: dS
  Panel<> dquery;             // [all rows, key size]
  Panel<> dkey;               // [kKeys, key size]
  Panel<> dvalue;             // [kKeys, value size]
  Row* rows;                  // [all rows]
  Statistics* statistics;     // [all rows]
};

class Differentiator {
 public:
  Differentiator(const AttentionBackward& task, const KeyHead& head, const Workspace& space)
      : task_(task), in_(task.in), head_(head), space_(space), dropout_(in_.dropout) {}

  void run() const {
    clear(space_.dquery, head_.rows());
    for (int64_t row = 0; row < head_.rows(); ++row) {
      space_.rows[row] = head_.describe(row);
      space_.statistics[row] = statistics(row);
    }
    for (int64_t key = 0; key < head_.keys(); key += kKeys) {
      differentiate_keys({key, smaller(key + kKeys, head_.keys())});
    }
    for (int64_t row = 0; row < head_.rows(); ++row) {
      round_row(in_.dtype, space_.dquery.row(row), in_.key.size, in_.scale,
                head_.query_row(task_.dquery, in_.dtype, row));
    }
  }

 private:
  Statistics statistics(int64_t row) const {
    const auto saved = [&](const Heads<const void>& heads) {
      return *static_cast<const float*>(head_.query_row(heads, Dtype::kFloat, row));
    };
    const float max = saved(task_.max);
    const float total = task_.sum.data != nullptr ? saved(task_.sum) : 1;
    Statistics result{max == kMinusInfinity ? 0 : max, total == 0 ? 0 : 1 / total, 0};
    with_element_type(in_.dtype, [&]<class T>(T) {
      result.delta = static_cast<float>(sum(
          in_.value.size, [](Vec a, Vec b) { return a * b; },
          static_cast<const T*>(head_.query_row(task_.grad, in_.dtype, row)),
          static_cast<const T*>(head_.query_row(task_.out, in_.dtype, row))));
    });
    return result;
  }

  void differentiate_keys(const Span block) const {
    // Their gradients' panels are free until the sums begin.
    head_.widen(in_.key, block, space_.dkey);
    head_.widen(in_.value, block, space_.dvalue);
    pack_right(space_.dkey, block.size(), in_.key.size, /*transposed=*/false, space_.keys);
    pack_right(space_.dkey, block.size(), in_.key.size, /*transposed=*/true, space_.transposed_keys);
    pack_right(space_.dvalue, block.size(), in_.value.size, /*transposed=*/true, space_.transposed_values);
    clear(space_.dkey, block.size());
    clear(space_.dvalue, block.size());
    for (int64_t first = 0; first < head_.rows(); first += kRows) {
      const int64_t rows = smaller(kRows, head_.rows() - first);
      const Span columns = seen_by(space_.rows + first, rows).tiles_of(block);
      if (columns.empty()) {
        continue;
      }
      widen_rows(in_.query, first, rows, in_.key.size, in_.scale, space_.queries);
      widen_rows(task_.grad, first, rows, in_.value.size, 1, space_.grads);
      for (int64_t top = 0; top < rows; top += kTileRows) {
        differentiate_strip(first, top, smaller(kTileRows, rows - top), block);
      }
      const Span within{columns.begin - block.begin, columns.end - block.begin};
      add_transposed_product(space_.weights, space_.grads.right, rows, within, in_.value.size, space_.dvalue);
      add_transposed_product(space_.slopes, space_.queries.right, rows, within, in_.key.size, space_.dkey);
    }
    for (int64_t i = 0; i < block.size(); ++i) {
      round_row(in_.dtype, space_.dkey.row(i), in_.key.size, 1, head_.key_row(task_.dkey, in_.dtype, block.begin + i));
      round_row(in_.dtype, space_.dvalue.row(i), in_.value.size, 1,
                head_.key_row(task_.dvalue, in_.dtype, block.begin + i));
    }
  }

  [[gnu::noinline, gnu::flatten]] void widen_rows(const Heads<const void>& heads, int64_t first, int64_t rows,
                                                  int64_t size, float factor, const BothSides& to) const {
    for (int64_t row = 0; row < rows; ++row) {
      widen_row(in_.dtype, head_.query_row(heads, in_.dtype, first + row), size, factor, to.left.row(row));
    }
    pack_right(to.left, rows, size, /*transposed=*/false, to.right);
  }

  // Fills a strip of the weights and slopes of the block of rows from `first`, and adds its share of dQ.
  void differentiate_strip(int64_t first, int64_t top, int64_t height, const Span block) const {
    const Span columns = seen_by(space_.rows + first + top, height).tiles_of(block);
    if (columns.size() < block.size()) {
      clear(space_.weights.from(top), height);
      clear(space_.slopes.from(top), height);
    }
    if (columns.empty()) {
      return;
    }
    const int64_t skipped = columns.begin - block.begin;
    const Panel<> weights{space_.weights.row(top) + skipped, space_.weights.stride};
    const Panel<> slopes{space_.slopes.row(top) + skipped, space_.slopes.stride};
    multiply_strip(space_.queries.left.from(top), space_.transposed_keys.from(skipped),
                   {height, columns.size(), in_.key.size}, weights, false);
    multiply_strip(space_.grads.left.from(top), space_.transposed_values.from(skipped),
                   {height, columns.size(), in_.value.size}, slopes, false);
    for (int64_t i = 0; i < height; ++i) {
      differentiate_softmax(first + top + i, columns, weights.row(i), slopes.row(i));
    }
    multiply_strip(slopes, deeper(space_.keys, skipped), {height, in_.key.size, columns.size()},
                   space_.dquery.from(first + top), true);
  }

  NPU_INLINE void differentiate_softmax(int64_t index, const Span columns, float* weights, float* slopes) const {
    const Row& row = space_.rows[index];
    const auto [shift, factor, delta] = space_.statistics[index];
    finish_scores(in_, row, columns, weights);
    dropout_.apply(row.first_score + columns.begin, columns.size(), slopes);
    for (int64_t i = 0; i < columns.size(); i += kLanes) {
      const Vec each = weight(load(weights + i) - shift) * factor;
      store(weights + i, each);
      store(slopes + i, each == 0 ? Vec{} : each * (load(slopes + i) - delta));
    }
    dropout_.apply(row.first_score + columns.begin, columns.size(), weights);
    if (task_.dbias.data != nullptr) {
      float* dbias = static_cast<float*>(head_.bias_row(task_.dbias, Dtype::kFloat, index)) + columns.begin;
      const auto add = [gain = in_.bias_scale](Vec sum, Vec slope) { return sum + gain * slope; };
      map(columns.size(), Output<float>(dbias, 0), add, dbias, slopes);
    }
  }

  // sums[keys] += by_rows[:, keys]^T @ right
  static void add_transposed_product(Panel<> by_rows, Panel<> right, int64_t rows, const Span keys, int64_t size,
                                     Panel<> sums) {
    for (int64_t top = keys.begin; top < keys.end; top += kTileRows) {
      multiply_strip(TransposedPanel{by_rows.data + top, by_rows.stride}, right,
                     {smaller(kTileRows, keys.end - top), size, rows}, sums.from(top), true);
    }
  }

  const AttentionBackward& task_;
  const AttentionInputs& in_;
  const KeyHead& head_;
  Workspace space_;
  DropoutMask dropout_;
};

}  // namespace

template <>
void run<kIsa>(const AttentionBackward& task) {
  const AttentionInputs& in = task.in;
  const Items items(in, [](const Sequence& /*sequence*/) { return Cut{1, 1}; });
  if (items.count == 0) {
    return;
  }
  const auto by_rows = [&](int64_t rows, int64_t columns) {
    return PerThreadPanel::by_rows(items.count, rows, columns);
  };
  const auto right = [&](int64_t depth, int64_t columns) {
    return PerThreadPanel::by_columns(items.count, depth, columns);
  };
  const PerThreadPanel queries[] = {by_rows(kRows, in.key.size), right(kRows, in.key.size)};
  const PerThreadPanel grads[] = {by_rows(kRows, in.value.size), right(kRows, in.value.size)};
  const PerThreadPanel keys[] = {right(kKeys, in.key.size), right(in.key.size, kKeys), right(in.value.size, kKeys)};
  const PerThreadPanel scores[] = {by_rows(kRows, kKeys), by_rows(kRows, kKeys)};
  const PerThreadPanel sums[] = {by_rows(items.most_rows, in.key.size), by_rows(kKeys, in.key.size),
                                 by_rows(kKeys, in.value.size)};
  const PerThread<Row> rows(items.count, items.most_rows + 1);
  const PerThread<Statistics> statistics(items.count, items.most_rows + 1);
  items.for_each([&](const KeyHead& head, int64_t /*heads*/, int64_t /*part*/) {
    const Workspace space{.queries = {queries[0].mine(), queries[1].mine()},
                          .grads = {grads[0].mine(), grads[1].mine()},
                          .keys = keys[0].mine(),
                          .transposed_keys = keys[1].mine(),
                          .transposed_values = keys[2].mine(),
                          .weights = scores[0].mine(),
                          .slopes = scores[1].mine(),
                          .dquery = sums[0].mine(),
                          .dkey = sums[1].mine(),
                          .dvalue = sums[2].mine(),
                          .rows = rows.mine(),
                          .statistics = statistics.mine()};
    Differentiator(task, head, space).run();
  });
}

}  // namespace torch_npu::kernels
