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

// The heads of a position usually lie side by side, and memory is slow to give one of them alone. So few rows go
// through a short block of keys for several heads, while the next block is fetched in the order of its addresses.
constexpr int64_t kThinKeys = 32;
constexpr int64_t kThinHeads = 8;

struct Workspace {
  Panel<> queries;  // [kRows, key size], times the scale
  Panel<> widened;  // [kKeys, key or value size]
  Panel<> keys;     // right: [key size, kKeys]
  Panel<> values;   // right: [kKeys, value size]
  Panel<> weights;  // [a strip, kKeys]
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
    clear(space_.sums, heads_ * count_);
    clear(space_.queries.from(heads_ * count_), 1);  // three rows are multiplied as four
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

  // A row's slot is its place in the workspace.
  template <class Body>
  void for_each_row(const Body& body) const {
    for (int64_t head = 0; head < heads_; ++head) {
      for (int64_t row = 0; row < count_; ++row) {
        body(head_.later(head), first_ + row, head * count_ + row);
      }
    }
  }

  static void report(const KeyHead& head, const Heads<void>& statistic, int64_t row, float value) {
    if (statistic.data != nullptr) {
      *static_cast<float*>(head.query_row(statistic, Dtype::kFloat, row)) = value;
    }
  }

  void widen_keys(const KeyHead& head, const Span block) const {
    head.widen(in_.key, block, space_.widened);
    if (in_.key_tail.size > 0) {
      head.widen(in_.key_tail, block, space_.widened, in_.key.size);
      for (int64_t i = 0; i < block.size(); ++i) {
        store(space_.widened.row(i) + key_size(), Vec{});  // the tail's own padding may end short of a whole vector
      }
    }
  }

  void attend_tiled() {
    const Span seen = seen_by(rows_, count_);
    for (int64_t key = seen.begin; key < seen.end; key += kKeys) {
      const Span block{key, smaller(key + kKeys, seen.end)};
      widen_keys(head_, block);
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

  void attend_thin() {
    const bool in_place = !is_quantized(in_.key) && !is_quantized(in_.value) && in_.key_tail.size == 0 &&
                          in_.key.size % kLanes == 0 && in_.value.size % kLanes == 0;
    const Dtype dtype = in_place ? in_.dtype : Dtype::kFloat;
    const void* starts[kThinKeys];
    const void* upcoming[kThinKeys];
    // The rows of a block, in the cache or widened, and this head's share of what to fetch meanwhile.
    const auto rows_of = [&](const Cache& cache, int64_t size, int64_t head, Span block, Span next) {
      if (in_place) {
        head_.later(head).find(cache, block, starts);
      }
      for (int64_t i = in_place ? block.size() : 0; i < kThinKeys; ++i) {
        starts[i] = in_place ? starts[0] : space_.widened.row(i < block.size() ? i : 0);
      }
      const int64_t found = find_share(cache, head, next, upcoming);
      for (int64_t i = found; i < kThinKeys; ++i) {
        upcoming[i] = starts[0];
      }
      return CacheRows{starts, block.size(), round_up(size, kLanes), upcoming, cache.size * element_bytes(in_, cache)};
    };
    Span left[kThinHeads];
    for (int64_t head = 0; head < heads_; ++head) {
      left[head] = seen_by(rows_ + head * count_, count_);
    }
    for (bool more = true; more;) {
      more = false;
      for (int64_t head = 0; head < heads_; ++head) {
        const Span block = left[head].take(kThinKeys);
        if (block.empty()) {
          continue;
        }
        const Span next = Span(left[head]).take(kThinKeys);
        more = more || !next.empty();
        if (!in_place) {
          widen_keys(head_.later(head), block);
        }
        multiply_thin(dtype, head * count_, rows_of(in_.key, key_size(), head, block, next));
        soften(head * count_, count_, block);
        if (!in_place) {
          head_.later(head).widen(in_.value, block, space_.widened);
        }
        add_thin(dtype, head * count_, rows_of(in_.value, in_.value.size, head, block, next));
      }
    }
  }

  // Deals the rows that all the heads have for `keys` among them, in the order of their addresses. Returns how many.
  int64_t find_share(const Cache& cache, int64_t head, const Span keys, const void** starts) const {
    if (keys.empty() || heads_ == 1 || cache.heads.head_stride > cache.heads.position_stride) {
      head_.later(head).find(cache, keys, starts);
      return keys.size();
    }
    const Span share{head * keys.size() / heads_, (head + 1) * keys.size() / heads_};
    const void* positions[kThinKeys];
    head_.find(cache, {keys.begin + share.begin, keys.begin + share.end}, positions);
    const int64_t step = cache.heads.head_stride * element_bytes(in_, cache);
    int64_t found = 0;
    for (int64_t i = 0; i < share.size(); ++i) {
      for (int64_t j = 0; j < heads_ && found < kThinKeys; ++j) {
        starts[found++] = static_cast<const char*>(positions[i]) + j * step;
      }
    }
    return found;
  }

  void multiply_thin(Dtype dtype, int64_t slot, const CacheRows& keys) const {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t top = 0; top < count_; top += kThinRows) {
        with_constant<kThinRows>(count_ - top, [&](auto rows) {
          multiply_keys<rows == 3 ? 4 : rows(), T>(space_.queries.from(slot + top), keys, space_.weights.from(top));
        });
      }
    });
  }

  void add_thin(Dtype dtype, int64_t slot, const CacheRows& values) const {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t top = 0; top < count_; top += kThinRows) {
        with_constant<kThinRows>(count_ - top, [&](auto rows) {
          add_values<rows, T>(space_.weights.from(top), values, space_.sums.from(slot + top));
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
  const int64_t thin_heads = divide_up(in.kv_heads, pieces);
  const Items items(in, [&](const Sequence& sequence) {
    const int64_t rows = sequence.queries * in.group;
    return Cut{rows <= kFewRows ? thin_heads : 1, divide_up(rows, kRows)};
  });
  if (items.count == 0) {
    return;
  }
  const bool tiled = items.most_rows > kFewRows;
  const int64_t rows = larger(smaller(items.most_rows, kRows), thin_heads * smaller(items.most_rows, kFewRows));
  const int64_t keys = smaller(items.most_keys, tiled ? kKeys : kThinKeys);
  const int64_t key_size = in.key.size + in.key_tail.size;
  const auto queries = PerThreadPanel::by_rows(items.count, rows + 1, key_size);
  const auto widened = PerThreadPanel::by_rows(items.count, keys, larger(key_size, in.value.size));
  const auto key_panel = PerThreadPanel::by_columns(items.count, tiled ? key_size : 0, keys);
  const auto value_panel = PerThreadPanel::by_columns(items.count, tiled ? keys : 0, in.value.size);
  const auto weights = PerThreadPanel::by_rows(items.count, larger(kTileRows, kFewRows), keys);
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
