// Online softmax: each row keeps the largest score so far, and its sums relative to that. A block of keys is widened
// once for a block of rows, and each strip of those goes from scores to values without leaving the first-level cache.
#include "kernels/cpu/attention_core.h"
#include "kernels/cpu/attention_thin.h"

namespace torch_npu::kernels {
namespace {

// At a head size of 128, a block's keys and values take 200 KiB of the second-level cache, and its rows as much.
constexpr int64_t kKeys = 192;
constexpr int64_t kRows = 192;

// Up to this many rows, rearranging a block for the GEMM core would cost more than it saves.
constexpr int64_t kFewRows = 2 * kThinRows;

struct Workspace {
  Panel<> queries;  // [kRows, key size], times the scale
  Panel<> widened;  // [kKeys, key or value size]
  Panel<> keys;     // right: [key size, kKeys]
  Panel<> values;   // right: [kKeys, value size]
  Panel<> weights;  // [a strip or all the few rows, kKeys]
  Panel<> sums;     // [kRows, value size]
};

// A block of the rows of one key head, or the few rows of each of several.
class Attender {
 public:
  Attender(const Attention& task, const KeyHead& head, int64_t heads, int64_t first, int64_t count,
           const Workspace& space)
      : task_(task),
        in_(task.in),
        head_(head),
        heads_(heads),
        first_(first),
        count_(count),
        space_(space),
        dropout_(in_.dropout) {}

  void run() {
    clear(space_.sums, heads_ * pitch());
    if (pitch() > count_) {
      clear(space_.queries, heads_ * pitch());
    }
    for_each_row([&](const KeyHead& head, int64_t row, int64_t slot) {
      rows_[slot] = head.describe(row);
      widen_row(in_.dtype, head.query_row(in_.query, in_.dtype, row), key_size(), in_.scale, space_.queries.row(slot));
      largest_[slot] = in_.sinks != nullptr ? in_.sinks[head.query_head(row)] : kMinusInfinity;
      total_[slot] = largest_[slot] == kMinusInfinity ? 0 : 1;
    });
    count_ <= kFewRows ? attend_thin() : attend_tiled();
    for_each_row([&](const KeyHead& head, int64_t row, int64_t slot) {
      round_row(task_.out_dtype, space_.sums.row(slot), in_.value.size, total_[slot] == 0 ? 0 : 1 / total_[slot],
                head.query_row(task_.out, task_.out_dtype, row));
      report(head, task_.max, row, largest_[slot]);
      report(head, task_.sum, row, total_[slot]);
    });
  }

 private:
  int64_t key_size() const { return in_.key.size + in_.key_tail.size; }

  int64_t pitch() const { return count_ <= kFewRows ? thin_pitch(count_) : count_; }

  // A row's slot is its place in the workspace.
  template <class Body>
  void for_each_row(const Body& body) const {
    for (int64_t head = 0; head < heads_; ++head) {
      for (int64_t row = 0; row < count_; ++row) {
        body(head_.later(head), first_ + row, head * pitch() + row);
      }
    }
  }

  static void report(const KeyHead& head, const Heads<void>& statistic, int64_t row, float value) {
    if (statistic.data != nullptr) {
      *static_cast<float*>(head.query_row(statistic, Dtype::kFloat, row)) = value;
    }
  }

  void widen_keys(const Span block) const {
    head_.widen(in_.key, block, space_.widened);
    if (in_.key_tail.size > 0) {
      head_.widen(in_.key_tail, block, space_.widened, in_.key.size);
      for (int64_t i = 0; i < block.size(); ++i) {
        store(space_.widened.row(i) + key_size(), Vec{});  // the tail's own padding may end short of a whole vector
      }
    }
  }

  void attend_tiled() {
    const Span seen = seen_by(rows_, count_);
    for (int64_t key = seen.begin; key < seen.end; key += kKeys) {
      const Span block{key, smaller(key + kKeys, seen.end)};
      widen_keys(block);
      pack_right(space_.widened, block.size(), key_size(), /*transposed=*/true, space_.keys);
      head_.widen(in_.value, block, space_.widened);
      pack_right(space_.widened, block.size(), in_.value.size, /*transposed=*/false, space_.values);
      for (int64_t top = 0; top < count_; top += kTileRows) {
        const int64_t height = smaller(kTileRows, count_ - top);
        const Span columns = seen_by(rows_ + top, height).tiles_of(block);
        if (columns.empty()) {
          continue;
        }
        const int64_t skipped = columns.begin - block.begin;
        multiply_strip(space_.queries.from(top), space_.keys.from(skipped), {height, columns.size(), key_size()},
                       space_.weights, false);
        soften(top, height, columns, space_.weights);
        multiply_strip(space_.weights, deeper(space_.values, skipped), {height, in_.value.size, columns.size()},
                       space_.sums.from(top), true);
      }
    }
  }

  void attend_thin() {
    Span left;
    for (int64_t head = 0; head < heads_; ++head) {
      left = left | seen_by(rows_ + head * pitch(), count_);
    }
    while (!left.empty()) {
      const ThinBlock block{in_, head_, heads_, count_, left.take(kThinKeys), space_.widened};
      block.multiply(space_.queries, space_.weights);
      for (int64_t top = 0; top < heads_ * pitch(); top += pitch()) {
        soften(top, count_, block.keys, space_.weights.from(top));
      }
      block.add(space_.weights, space_.sums);
    }
  }

  // Turns a strip of products into weights, and rescales what its rows have summed so far to match them.
  [[gnu::noinline, gnu::flatten]] void soften(int64_t top, int64_t height, const Span columns, const Panel<> strip) {
    const int64_t count = columns.size();
    for (int64_t row = top; row < top + height; ++row) {
      float* weights = strip.row(row - top);
      finish_scores(in_, rows_[row], columns, weights);
      Vec largest = splat(largest_[row]);
      for (int64_t i = 0; i < count; i += kLanes) {
        largest = larger(load(weights + i), largest);
      }
      const float peak = largest_lane(largest);
      const float shift = peak == kMinusInfinity ? 0 : peak;
      Vec total{};
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec each = weight(load(weights + i) - shift);
        total += each;
        store(weights + i, each);
      }
      dropout_.apply(rows_[row].first_score + columns.begin, count, weights);
      if (peak != largest_[row] && total_[row] != 0) {
        const Vec fade = weight(splat(largest_[row] - shift));
        total_[row] *= fade[0];
        float* sums = space_.sums.row(row);
        for (int64_t i = 0; i < in_.value.size; i += kLanes) {
          store(sums + i, load(sums + i) * fade);
        }
      }
      largest_[row] = peak;
      total_[row] += sum_lanes(total);
    }
  }

  const Attention& task_;
  const AttentionInputs& in_;
  const KeyHead& head_;
  int64_t heads_;
  int64_t first_;
  int64_t count_;
  Workspace space_;
  DropoutMask dropout_;
  Row rows_[kRows];
  float largest_[kRows];
  float total_[kRows];
};

}  // namespace

template <>
void run<kIsa>(const Attention& task) {
  const AttentionInputs& in = task.in;
  // Two items for each thread, if the batch alone does not give that.
  const int64_t pieces =
      larger(divide_up(2 * thread_count(), larger<int64_t>(in.batch, 1)), divide_up(in.kv_heads, kThinHeads));
  const int64_t thin_heads =
      in.key.heads.head_stride < in.key.heads.position_stride ? divide_up(in.kv_heads, pieces) : 1;
  const Items items(in, [&](const Sequence& sequence) {
    const int64_t rows = sequence.queries * in.group;
    return Cut{rows <= kFewRows ? thin_heads : 1, divide_up(rows, kRows)};
  });
  if (items.count == 0) {
    return;
  }
  const bool tiled = items.most_rows > kFewRows;
  const int64_t thin_rows = thin_heads * thin_pitch(smaller(items.most_rows, kFewRows));
  const int64_t rows = larger(smaller(items.most_rows, kRows), thin_rows);
  const int64_t keys = smaller(items.most_keys, tiled ? kKeys : kThinKeys);
  const int64_t key_size = in.key.size + in.key_tail.size;
  const auto queries = PerThreadPanel::by_rows(items.count, rows, key_size);
  const auto widened = PerThreadPanel::by_rows(items.count, larger(tiled ? keys : 0, larger(kLanes, kValueStreams)),
                                               larger(key_size, in.value.size));
  const auto key_panel = PerThreadPanel::by_columns(items.count, tiled ? key_size : 0, keys);
  const auto value_panel = PerThreadPanel::by_columns(items.count, tiled ? keys : 0, in.value.size);
  const auto weights = PerThreadPanel::by_rows(items.count, larger(kTileRows, thin_rows), keys);
  const auto sums = PerThreadPanel::by_rows(items.count, rows, in.value.size);
  items.for_each([&](const KeyHead& head, int64_t heads, int64_t part) {
    const Workspace space{queries.mine(),     widened.mine(), key_panel.mine(),
                          value_panel.mine(), weights.mine(), sums.mine()};
    // Causal rows cost more the later they are, so those go first and the cheap ones even out the threads.
    const int64_t parts = divide_up(head.rows(), kRows);
    const int64_t height = round_up(divide_up(head.rows(), parts), kTileRows);
    const int64_t first = (parts - 1 - part) * height;
    if (first < head.rows()) {
      Attender(task, head, heads, first, smaller(height, head.rows() - first), space).run();
    }
  });
}

template <>
void run<kIsa>(const DropoutBits& task) {
  const DropoutMask mask(task.dropout);
  constexpr int64_t kScores = 16;  // whole vectors and whole bytes
  parallel_for(divide_up(task.bytes, 2), kScores, [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) {
      float bits = 0;
      for (int64_t i = 0; i < kScores; i += kLanes) {
        const Vec places =
            from_lanes([=](int64_t lane) { return static_cast<float>(1U << static_cast<unsigned>(i + lane)); });
        bits += sum_lanes(mask.kept(pair * kScores + i) ? places : Vec{});
      }
      const auto word = static_cast<uint16_t>(bits);
      std::memcpy(task.bits + 2 * pair, &word, smaller<int64_t>(2, task.bytes - 2 * pair));
    }
  });
}

}  // namespace torch_npu::kernels
