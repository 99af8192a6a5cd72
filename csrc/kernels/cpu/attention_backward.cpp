// The weights P are recomputed, a block at a time, from the saved logsumexp. With D for dropout and dO for grad:
//   dS = P * (D(dO @ V^T) - rowsum(dO * O)),  dV = D(P)^T @ dO,  dK = scale * dS^T @ Q,  dQ = scale * dS @ K
// One thread does a whole key head, so no sum is shared and the result is deterministic.
#include "kernels/cpu/attention_core.h"

namespace torch_npu::kernels {
namespace {

// Each of the two phases of a block then works in about 300 KiB, at a head size of 128.
constexpr int64_t kKeys = 96;
constexpr int64_t kRows = 96;

// A block of rows, or of keys, in both the forms that its products need.
struct BothSides {
  Panel<> left;
  Panel<> right;
};

struct Workspace {
  BothSides queries;          // [kRows, key_size]
  BothSides grads;            // [kRows, value_size]
  Panel<> keys;               // right: [kKeys, key_size]
  Panel<> transposed_keys;    // right: [key_size, kKeys]
  Panel<> transposed_values;  // right: [value_size, kKeys]
  Panel<> weights;            // [kRows, kKeys]: D(P)
  Panel<> slopes;             // [kRows, kKeys]: dS
  Panel<> flipped;            // [kKeys, kRows]
  Panel<> dquery;             // [all rows, key_size]
  Panel<> dkey;               // [kKeys, key_size]
  Panel<> dvalue;             // [kKeys, value_size]
  float* deltas;              // [all rows]: rowsum(dO * O)
};

template <class T>
class Differentiator {
 public:
  Differentiator(const AttentionBackward& task, int64_t index, const Workspace& space)
      : task_(task), in_(task.in), head_(task.in, index), space_(space) {}

  void run() const {
    const int64_t rows = in_.queries * in_.group;
    for (int64_t row = 0; row < rows; ++row) {
      space_.deltas[row] = static_cast<float>(sum(
          in_.value_size, [](Vec a, Vec b) { return a * b; }, head_.query_row(task_.grad, row),
          head_.query_row(task_.out, row)));
    }
    for (int64_t key = 0; key < in_.keys; key += kKeys) {
      differentiate_keys(key, smaller(kKeys, in_.keys - key));
    }
    for (int64_t row = 0; row < rows; ++row) {
      round_row(head_.query_row(task_.dquery, row), space_.dquery.row(row), in_.key_size, in_.scale);
    }
  }

 private:
  void differentiate_keys(int64_t key, int64_t keys) const {
    widen_right(head_.matrix(in_.key, /*transposed=*/false), {key, keys, 0, in_.key_size}, space_.keys);
    widen_right(head_.matrix(in_.key, /*transposed=*/true), {0, in_.key_size, key, keys}, space_.transposed_keys);
    widen_right(head_.matrix(in_.value, /*transposed=*/true), {0, in_.value_size, key, keys}, space_.transposed_values);
    std::memset(space_.dkey.data, 0, keys * space_.dkey.stride * sizeof(float));
    std::memset(space_.dvalue.data, 0, keys * space_.dvalue.stride * sizeof(float));
    const int64_t rows = in_.queries * in_.group;
    for (int64_t row = in_.causal ? key * in_.group : 0; row < rows; row += kRows) {
      Block block{row, smaller(kRows, rows - row), key, 0};
      block.columns = smaller(keys, head_.visible_keys(row + block.rows - 1) - key);
      widen_rows(in_.query, block, in_.key_size, space_.queries);
      widen_rows(task_.grad, block, in_.value_size, space_.grads);
      differentiate_scores(block);
      add_transposed_product(space_.weights, space_.grads.right, block, in_.value_size, space_.dvalue);
      add_transposed_product(space_.slopes, space_.queries.right, block, in_.key_size, space_.dkey);
    }
    for (int64_t i = 0; i < keys; ++i) {
      round_row(head_.key_row(task_.dkey, key + i), space_.dkey.row(i), in_.key_size, in_.scale);
      round_row(head_.key_row(task_.dvalue, key + i), space_.dvalue.row(i), in_.value_size, 1);
    }
  }

  void widen_rows(const Heads<const void>& heads, const Block& block, int64_t size, const BothSides& to) const {
    head_.widen_rows(heads, block.first_row, block.rows, size, to.left);
    widen_right(to.left.matrix(/*transposed=*/false), {0, block.rows, 0, round_up(size, kLanes)}, to.right);
  }

  // Fills the weights and slopes of a block of rows and keys, and adds its share of dQ.
  void differentiate_scores(const Block& block) const {
    for (int64_t top = 0; top < block.rows; top += kTileRows) {
      const int64_t height = smaller(kTileRows, block.rows - top);
      const int64_t first = block.first_row + top;
      const int64_t count = smaller(block.columns, head_.visible_keys(first + height - 1) - block.first_column);
      multiply_strip(space_.queries.left.from(top), space_.transposed_keys, {height, count, in_.key_size},
                     space_.weights.from(top), false);
      multiply_strip(space_.grads.left.from(top), space_.transposed_values, {height, count, in_.value_size},
                     space_.slopes.from(top), false);
      for (int64_t i = 0; i < height; ++i) {
        differentiate_softmax(first + i, block, space_.weights.row(top + i), space_.slopes.row(top + i));
      }
      multiply_strip(space_.slopes.from(top), space_.keys, {height, in_.key_size, count}, space_.dquery.from(first),
                     block.first_column > 0);
    }
  }

  NPU_INLINE void differentiate_softmax(int64_t row, const Block block, float* weights, float* slopes) const {
    const Scores<T> scores = head_.scores(row, block.first_column, block.columns, weights);
    const Dropout dropout(in_, head_.flat_index(row));
    const float logsumexp = task_.logsumexp[head_.flat_index(row)];
    const float delta = space_.deltas[row];
    int64_t i = 0;
    for (; i < scores.visible; i += kLanes) {
      const Vec each = weight(scores(i) - logsumexp);
      const Vec kept = dropout.apply(each, block.first_column + i);
      store(weights + i, kept);
      store(slopes + i, kept * load(slopes + i) - each * delta);
    }
    for (; i < block.columns; i += kLanes) {
      store(weights + i, Vec{});
      store(slopes + i, Vec{});
    }
  }

  // sums += by_rows^T @ right
  void add_transposed_product(Panel<> by_rows, Panel<> right, const Block& block, int64_t size, Panel<> sums) const {
    widen_left(by_rows.matrix(/*transposed=*/true), {0, block.columns, 0, block.rows}, space_.flipped);
    for (int64_t top = 0; top < block.columns; top += kTileRows) {
      multiply_strip(space_.flipped.from(top), right, {smaller(kTileRows, block.columns - top), size, block.rows},
                     sums.from(top), true);
    }
  }

  const AttentionBackward& task_;
  const AttentionInputs& in_;
  KeyHead<T> head_;
  const Workspace& space_;
};

}  // namespace

template <>
void run<kIsa>(const AttentionBackward& task) {
  const AttentionInputs& in = task.in;
  const int64_t items = in.batch * in.kv_heads;
  const int64_t all_rows = in.queries * in.group;
  const auto by_rows = [=](int64_t rows, int64_t columns) { return PerThreadPanel::by_rows(items, rows, columns); };
  const auto right = [=](int64_t depth, int64_t columns) { return PerThreadPanel::by_columns(items, depth, columns); };
  const PerThreadPanel queries[] = {by_rows(kRows, in.key_size), right(kRows, in.key_size)};
  const PerThreadPanel grads[] = {by_rows(kRows, in.value_size), right(kRows, in.value_size)};
  const PerThreadPanel keys[] = {right(kKeys, in.key_size), right(in.key_size, kKeys), right(in.value_size, kKeys)};
  const PerThreadPanel scores[] = {by_rows(kRows, kKeys), by_rows(kRows, kKeys), by_rows(kKeys, kRows)};
  const PerThreadPanel sums[] = {by_rows(all_rows, in.key_size), by_rows(kKeys, in.key_size),
                                 by_rows(kKeys, in.value_size)};
  const PerThread<float> deltas(items, all_rows);
  with_element_type(in.dtype, [&]<class T>(T) {
    parallel_for(items, all_rows * in.keys * (in.key_size + in.value_size), [&](int64_t begin, int64_t end) {
      const Workspace space{.queries = {queries[0].mine(), queries[1].mine()},
                            .grads = {grads[0].mine(), grads[1].mine()},
                            .keys = keys[0].mine(),
                            .transposed_keys = keys[1].mine(),
                            .transposed_values = keys[2].mine(),
                            .weights = scores[0].mine(),
                            .slopes = scores[1].mine(),
                            .flipped = scores[2].mine(),
                            .dquery = sums[0].mine(),
                            .dkey = sums[1].mine(),
                            .dvalue = sums[2].mine(),
                            .deltas = deltas.mine()};
      for (int64_t item = begin; item < end; ++item) {
        Differentiator<T>(task, item, space).run();
      }
    });
  });
}

}  // namespace torch_npu::kernels
