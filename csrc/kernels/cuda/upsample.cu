// A first, small kernel turns each axis into a table, which the others then find in the cache.
#include "kernels/cuda/skeleton.cuh"
#include "kernels/upsample.h"

namespace torch_npu::kernels::cuda {
namespace {

using Axis = UpsampleBySteps::Axis;

// Going forward, the input that each output copies. Going backward, input i was copied by the outputs from entry i up
// to entry i + 1.
struct Tables {
  int32_t* depth;
  int32_t* height;
  int32_t* width;
};

NPU_SHARED int64_t table_length(const Axis& axis, bool backward) { return backward ? axis.input + 1 : axis.output; }

NPU_DEVICE void fill_entry(const Axis& axis, bool backward, int64_t entry, int32_t* table) {
  if (entry >= table_length(axis, backward)) {
    return;
  }
  const auto source = [&](int64_t output) {
    return nearest_exact_source(static_cast<int32_t>(output), axis.step, static_cast<int32_t>(axis.input - 1));
  };
  int64_t begin = 0;
  for (int64_t end = backward ? axis.output : 0; begin < end;) {
    if (const int64_t middle = (begin + end) / 2; source(middle) < entry) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  table[entry] = backward ? static_cast<int32_t>(begin) : source(entry);
}

__global__ void fill_tables(int64_t count, const UpsampleBySteps task, const Tables tables) {
  for_each_item(count, [&](int64_t entry) {
    fill_entry(task.depth, task.backward, entry, tables.depth);
    fill_entry(task.height, task.backward, entry, tables.height);
    fill_entry(task.width, task.backward, entry, tables.width);
  });
}

// Items are numbered through the result's [planes, depth, height], and then through the pieces of a row.
struct Sizes {
  Divisor depth;
  Divisor height;
  Divisor pieces;
};

struct Position {
  NPU_DEVICE Position(const Sizes& sizes, int64_t item)
      : piece(sizes.pieces.take_from(item)),
        row(item),
        y(sizes.height.take_from(item)),
        z(sizes.depth.take_from(item)),
        plane(item) {}

  int64_t piece;
  int64_t row;
  int64_t y;
  int64_t z;
  int64_t plane;
};

// Finding the row takes longer than moving an element, so a piece has this many packs or columns. They lie a whole
// number of pieces apart, which keeps neighbouring threads on neighbouring memory.
constexpr int kPerPiece = 4;

template <class T, int kWidth>
__global__ void upsample(int64_t count, const UpsampleBySteps task, const Tables tables, const Sizes sizes) {
  for_each_item(count, [&](int64_t item) {
    const Position at(sizes, item);
    const int64_t row = (at.plane * task.depth.input + tables.depth[at.z]) * task.height.input + tables.height[at.y];
    const T* from = static_cast<const T*>(task.from) + row * task.width.input;
    T* to = static_cast<T*>(task.to) + at.row * task.width.output;
#pragma unroll
    for (int j = 0; j < kPerPiece; ++j) {
      if (const int64_t x = (at.piece + j * sizes.pieces.value()) * kWidth; x < task.width.output) {
        const auto sources = load_pack<kWidth>(tables.width + x);
        store_pack(to + x, make_pack<kWidth>([&](int i) { return from[sources.of[i]]; }));
      }
    }
  });
}

// Calls add(row) for each row of the output's gradient that copied the input's row `at`.
template <class T, class Add>
NPU_DEVICE void for_each_copy(const UpsampleBySteps& task, const Tables& tables, const Position& at, const Add& add) {
  const int32_t first_y = tables.height[at.y];
  const int32_t end_y = tables.height[at.y + 1];
#pragma unroll 1
  for (int32_t z = tables.depth[at.z]; z < tables.depth[at.z + 1]; ++z) {
    const int64_t first_row = (at.plane * task.depth.output + z) * task.height.output;
#pragma unroll 2
    for (int32_t y = first_y; y < end_y; ++y) {
      add(static_cast<const T*>(task.from) + (first_row + y) * task.width.output);
    }
  }
}

// Where the width doubles, as in feature pyramids and decoders, a piece is a pack: the sums of two packs' neighbours.
template <class T, int kWidth>
__global__ void halve_width(int64_t count, const UpsampleBySteps task, const Tables tables, const Sizes sizes) {
  for_each_item(count, [&](int64_t item) {
    const Position at(sizes, item);
    Floats<2 * kWidth> total{};
    for_each_copy<T>(task, tables, at,
                     [&](const T* row) { total = total + load<2 * kWidth>(row + at.piece * 2 * kWidth); });
    store(static_cast<T*>(task.to) + item * kWidth,
          make_pack<kWidth>([&](int i) { return total.of[2 * i] + total.of[2 * i + 1]; }));
  });
}

// A team shares out the columns that copied each input. Nothing bounds their number, so the sums are doubles.
template <class T>
__global__ void upsample_backward(int64_t count, const UpsampleBySteps task, const Tables tables, const Sizes sizes) {
  for_each_row(count, [&](int64_t item, bool active) {
    const Position at(sizes, item);
    const auto column = [&](int j) { return at.piece + j * sizes.pieces.value(); };
    int32_t first[kPerPiece];
    int32_t length[kPerPiece];
    int32_t longest = 0;
#pragma unroll
    for (int j = 0; j < kPerPiece; ++j) {
      first[j] = tables.width[smaller(column(j), task.width.input)];
      length[j] = tables.width[smaller(column(j) + 1, task.width.input)] - first[j];
      longest = larger(longest, length[j]);
    }
    double totals[kPerPiece] = {};
#pragma unroll 1
    for (auto x = static_cast<int32_t>(threadIdx.x); x < longest; x += static_cast<int32_t>(blockDim.x)) {
      for_each_copy<T>(task, tables, at, [&](const T* row) {
#pragma unroll
        for (int j = 0; j < kPerPiece; ++j) {
          totals[j] += widen(x < length[j] ? row[first[j] + x] : T{});
        }
      });
    }
#pragma unroll
    for (int j = 0; j < kPerPiece; ++j) {
      const double total = team_sum(totals[j]);
      if (active && threadIdx.x == 0 && column(j) < task.width.input) {
        static_cast<T*>(task.to)[at.row * task.width.input + column(j)] = round_to<T>(static_cast<float>(total));
      }
    }
  });
}

Tables make_tables(const UpsampleBySteps& task, Gpu& gpu) {
  const int64_t depth = table_length(task.depth, task.backward);
  const int64_t height = table_length(task.height, task.backward);
  const int64_t width = table_length(task.width, task.backward);
  auto* entries = workspace<int32_t>(gpu, width + height + depth);
  const Tables tables{entries + width + height, entries + width, entries};  // the width's is read in packs
  launch_items(gpu, fill_tables, larger(depth, larger(height, width)), task, tables);
  return tables;
}

// Floats hold every half-integer below this.
constexpr int64_t kExactHalves = 1 << 23;

// With few rows to each input, which floats add accurately.
bool doubles_width(const UpsampleBySteps& task) {
  const auto few = [](const Axis& axis) { return axis.output <= 4 * axis.input; };
  const Axis& width = task.width;
  return width.output == 2 * width.input && width.step == 0.5F && width.output < kExactHalves && few(task.depth) &&
         few(task.height);
}

}  // namespace

template <>
void run(const UpsampleBySteps& task, Gpu& gpu) {
  const Tables tables = make_tables(task, gpu);
  const auto of_result = [&](const Axis& axis) { return task.backward ? axis.input : axis.output; };
  const int64_t rows = task.planes * of_result(task.depth) * of_result(task.height);
  const int64_t width = of_result(task.width);
  const auto sizes = [&](int64_t pieces) {
    return Sizes{Divisor(of_result(task.depth)), Divisor(of_result(task.height)), Divisor(pieces)};
  };
  if (!task.backward) {
    with_pack(task.dtype, {task.to}, {width}, [&]<class T, int kWidth>(Pack<T, kWidth>) {
      const int64_t pieces = divide_up(width / kWidth, kPerPiece);
      launch_items(gpu, upsample<T, kWidth>, rows * pieces, task, tables, sizes(pieces));
    });
    return;
  }
  const Alignment alignment =
      Alignment().of_addresses({task.from, task.to}).of_lengths({width}, element_bytes(task.dtype));
  with_element_type(task.dtype, [&]<class T>(T) {
    constexpr int kWidth = kPackBytes / sizeof(T);
    if (doubles_width(task) && alignment.bytes() == kPackBytes) {
      return launch_items(gpu, halve_width<T, kWidth>, rows * (width / kWidth), task, tables, sizes(width / kWidth));
    }
    // About four columns for each thread of a team.
    const int64_t pieces = divide_up(width, kPerPiece);
    const int64_t team = smaller<int64_t>(divide_up(task.width.output, 4 * width), kWarp);
    launch_rows(gpu, upsample_backward<T>, rows * pieces, team, rows * pieces, task, tables, sizes(pieces));
  });
}

}  // namespace torch_npu::kernels::cuda
