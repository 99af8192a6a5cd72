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

// A head's rows in a cache are often a power of two apart, so that only a few dozen fit its sets of the caches.
constexpr int64_t kThinKeys = 64;

struct Workspace {
  Panel<> queries;  // [kRows, key size], times the scale
  Panel<> widened;  // [kKeys, key or value size]
  Panel<> keys;     // right: [key size, kKeys]
  Panel<> values;   // right: [kKeys, value size]
  Panel<> weights;  // [a strip, kKeys]
  Panel<> sums;     // [kRows, value size]
};

// A block of the rows of one key head.
class Attender {
 public:
  Attender(const Attention& task, const KeyHead& head, int64_t first, int64_t count, const Workspace& space)
      : task_(task), in_(task.in), head_(head), first_(first), count_(count), space_(space), dropout_(in_.dropout) {}

  void run() {
    clear(space_.sums, count_);
    if (count_ <= kFewRows) {
      clear(space_.queries, round_up(count_, kThinRows));
    }
    for (int64_t row = 0; row < count_; ++row) {
      rows_[row] = head_.describe(first_ + row);
      widen_row(in_.dtype, head_.query_row(in_.query, in_.dtype, first_ + row), key_size(), in_.scale,
                space_.queries.row(row));
      largest_[row] = in_.sinks != nullptr ? in_.sinks[head_.query_head(first_ + row)] : kMinusInfinity;
      total_[row] = largest_[row] == kMinusInfinity ? 0 : 1;
    }
    const Span seen = seen_by(rows_, count_);
    count_ <= kFewRows ? attend_thin(seen) : attend_tiled(seen);
    for (int64_t row = 0; row < count_; ++row) {
      round_row(task_.out_dtype, space_.sums.row(row), in_.value.size, total_[row] == 0 ? 0 : 1 / total_[row],
                head_.query_row(task_.out, task_.out_dtype, first_ + row));
      report(task_.max, row, largest_[row]);
      report(task_.sum, row, total_[row]);
    }
  }

 private:
  int64_t key_size() const { return in_.key.size + in_.key_tail.size; }

  void report(const Heads<void>& statistic, int64_t row, float value) const {
    if (statistic.data != nullptr) {
      *static_cast<float*>(head_.query_row(statistic, Dtype::kFloat, first_ + row)) = value;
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

  void attend_tiled(const Span seen) {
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
        soften(top, height, columns);
        multiply_strip(space_.weights, deeper(space_.values, skipped), {height, in_.value.size, columns.size()},
                       space_.sums.from(top), true);
      }
    }
  }

  void attend_thin(const Span seen) {
    const bool in_place = in_.key.scale.heads.data == nullptr && in_.value.scale.heads.data == nullptr &&
                          in_.key_tail.size == 0 && in_.key.size % kLanes == 0 && in_.value.size % kLanes == 0;
    const void* keys[kThinKeys];
    const void* values[kThinKeys];
    const void* widened[kThinKeys];
    const auto block_from = [&](int64_t key) { return Span{key, smaller(key + kThinKeys, seen.end)}; };
    const auto find = [&](const Cache& cache, const Span block, const void** starts) {
      head_.find(cache, block, starts);
      for (int64_t i = larger<int64_t>(block.size(), 0); i < kThinKeys && !block.empty(); ++i) {
        starts[i] = starts[0];
      }
    };
    find(in_.key, block_from(seen.begin), keys);
    for (int64_t key = seen.begin; key < seen.end; key += kThinKeys) {
      const Span block = block_from(key);
      find(in_.value, block, values);
      if (!in_place) {
        for (int64_t i = 0; i < kThinKeys; ++i) {
          widened[i] = space_.widened.row(i < block.size() ? i : 0);
        }
        widen_keys(block);
      }
      const Dtype dtype = in_place ? in_.dtype : Dtype::kFloat;
      multiply_thin(dtype, {in_place ? keys : widened, values, block.size(), round_up(key_size(), kLanes)});
      soften(0, count_, block);
      find(in_.key, block_from(block.end), keys);
      if (!in_place) {
        head_.widen(in_.value, block, space_.widened);
      }
      add_thin(dtype, {in_place ? values : widened, keys, block.size(), round_up(in_.value.size, kLanes)});
    }
  }

  void multiply_thin(Dtype dtype, const CacheRows& keys) const {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t top = 0; top < count_; top += kThinRows) {
        with_constant<kThinRows>(count_ - top, [&](auto rows) {
          multiply_keys<rows == 3 ? 4 : rows(), T>(space_.queries.from(top), keys, space_.weights.from(top));
        });
      }
    });
  }

  void add_thin(Dtype dtype, const CacheRows& values) const {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t top = 0; top < count_; top += kThinRows) {
        with_constant<kThinRows>(count_ - top, [&](auto rows) {
          add_values<rows, T>(space_.weights.from(top), values, space_.sums.from(top));
        });
      }
    });
  }

  // Turns a strip of products into weights, and rescales what its rows have summed so far to match them.
  [[gnu::noinline, gnu::flatten]] void soften(int64_t top, int64_t height, const Span columns) {
    const int64_t count = columns.size();
    for (int64_t row = top; row < top + height; ++row) {
      float* weights = space_.weights.row(row - top);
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
  const Items items(in, [&](const Sequence& sequence) { return divide_up(sequence.queries * in.group, kRows); });
  if (items.count == 0) {
    return;
  }
  const bool tiled = items.most_rows > kFewRows;
  const int64_t rows = smaller(round_up(items.most_rows, kFewRows), kRows);
  const int64_t keys = smaller(items.most_keys, tiled ? kKeys : kThinKeys);
  const int64_t key_size = in.key.size + in.key_tail.size;
  const auto queries = PerThreadPanel::by_rows(items.count, rows, key_size);
  const auto widened = PerThreadPanel::by_rows(items.count, keys, larger(key_size, in.value.size));
  const auto key_panel = PerThreadPanel::by_columns(items.count, tiled ? key_size : 0, keys);
  const auto value_panel = PerThreadPanel::by_columns(items.count, tiled ? keys : 0, in.value.size);
  const auto weights = PerThreadPanel::by_rows(items.count, larger(kTileRows, kFewRows), keys);
  const auto sums = PerThreadPanel::by_rows(items.count, rows, in.value.size);
  items.for_each([&](const KeyHead& head, int64_t part) {
    const Workspace space{queries.mine(),     widened.mine(), key_panel.mine(),
                          value_panel.mine(), weights.mine(), sums.mine()};
    // Causal rows cost more the later they are, so those go first and the cheap ones even out the threads.
    const int64_t parts = divide_up(head.rows(), kRows);
    const int64_t height = round_up(divide_up(head.rows(), parts), kTileRows);
    const int64_t first = (parts - 1 - part) * height;
    if (first < head.rows()) {
      Attender(task, head, first, smaller(height, head.rows() - first), space).run();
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
