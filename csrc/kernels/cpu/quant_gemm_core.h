// Products whose right operand holds integers. Operands are widened to vectors of 32-bit words, which live in the float
// panels of gemm_core.h whatever they hold. A `Format` says what that is:
//
//   Words                             the vector type of operands and sums
//   kPerWord                          how many steps of k a word holds
//   kMaxDotRows                       up to how many rows of a it is cheaper to widen a transposed b again than once
//   group                             how many rows of b are widened alike
//   left(row, p, count)               a[row, p : p + count], padded with zeros
//   along(p, column, group, count)    b[p : p + count, column] of a transposed b
//   across(p, column, group, count)   b[p : p + kPerWord, column : column + count] of one that is not
//   address(line, position)           where an element of b lies
//   multiply_add(sums, left, right)
//   multiply(a, b, strip, sums, add)  as multiply_strip
#pragma once

#include "kernels/cpu/gemm_core.h"
#include "kernels/cpu/integers.h"
#include "kernels/quant_gemm.h"

namespace torch_npu::kernels {
namespace {

template <class Words>
NPU_INLINE void store_words(float* to, Words v) {
  std::memcpy(to, &v, sizeof(v));
}

// A word is never read as a float, which could change its bits.
template <class Words>
NPU_INLINE Words splat_word(const float* from) {
  return bit_cast<Words>(Bits{} + load_bytes<uint32_t>(from));
}

template <class Pick, class Words>
NPU_INLINE Words shuffle_words(Words a, Words b) {
  return bit_cast<Words>(shuffle<Pick>(bit_cast<Vec>(a), bit_cast<Vec>(b)));
}

template <int kWidth, class Words>
NPU_INLINE Words fold_words(Words a, Words b) {
  return shuffle_words<ZipInGroups<kWidth, 0>>(a, b) + shuffle_words<ZipInGroups<kWidth, 1>>(a, b);
}

// Writes the sum of the lanes of each of four vectors. Folding them together takes a third of the instructions.
template <class Words>
NPU_INLINE void sum_four(const Words* v, float* to) {
  Words sums = fold_words<2>(fold_words<1>(v[0], v[1]), fold_words<1>(v[2], v[3]));
  if constexpr (kLanes == 16) {
    sums += shuffle_words<Rotate<8>>(sums, sums);
  }
  if constexpr (kLanes >= 8) {
    sums += shuffle_words<Rotate<4>>(sums, sums);
  }
  std::memcpy(to, &sums, 4 * sizeof(float));
}

template <class Words>
[[gnu::noinline, gnu::flatten]] void apply_epilogue(const QuantGemm& task, const Block block, const Panel<> sums) {
  const Epilogue epilogue = task.epilogue;
  const auto write = [&]<class T>(T /*element*/) {
    for (int64_t row = 0; row < block.rows; ++row) {
      T* out = static_cast<T*>(epilogue.out) + (block.first_row + row) * task.n;
      const float row_scale = epilogue.row_scale != nullptr ? epilogue.row_scale[block.first_row + row] : 1;
      for_each_vector(block.columns, [&](int64_t i, int64_t count) {
        const int64_t column = block.first_column + i;
        Words sum = load_bytes<Words>(sums.row(row) + i);
        if (epilogue.bias != nullptr) {
          sum += load_bytes<Words>(static_cast<const int32_t*>(epilogue.bias) + column, 4 * count);
        }
        Vec v = std::is_same_v<Words, Vec> ? bit_cast<Vec>(sum) : to_floats(bit_cast<Ints>(sum));
        v = (epilogue.scale != nullptr ? v * load(epilogue.scale + column, count) : v) * row_scale;
        v = epilogue.offset != nullptr ? v + load(epilogue.offset + column, count) : v;
        if constexpr (std::is_same_v<T, int32_t>) {
          std::memcpy(out + column, &sum, 4 * count);
        } else if constexpr (std::is_same_v<T, int8_t>) {
          store_int8(out + column, round_to_bytes(v, -128, 127), count);
        } else {
          store(out + column, v, count);
        }
      });
    }
  };
  switch (epilogue.element) {
    case Epilogue::Element::kFloat:
      return write(float{});
    case Epilogue::Element::kHalf:
      return write(Half{});
    case Epilogue::Element::kBFloat16:
      return write(BFloat16{});
    case Epilogue::Element::kInt8:
      return write(int8_t{});
    case Epilogue::Element::kInt32:
      return write(int32_t{});
  }
}

template <class Format>
class QuantProduct {
 public:
  QuantProduct(const QuantGemm& task, const Format& format)
      : task_(task),
        format_(format),
        pass_rows_(divide_up(task.m, divide_up(task.m, kPassRows))),
        stride_(padded_stride(divide_up(task.k, kPerWord))),
        scratch_(round_up(task.m, pass_rows_), stride_ * int64_t{sizeof(float)}),
        a_{static_cast<float*>(scratch_.row(0)), stride_} {}

  void compute() const {
    widen_a();
    if (task_.b.transposed && task_.m <= Format::kMaxDotRows) {
      multiply_columns();
    } else if (!task_.b.transposed && task_.m <= ThinGemm::kMaxRows) {
      multiply_rows();
    } else {
      multiply_panels();
    }
  }

 private:
  using Words = typename Format::Words;
  static constexpr int64_t kPerWord = Format::kPerWord;
  static constexpr int64_t kPerVector = kPerWord * kLanes;

  // As in gemm.cpp, a strip of a stays in the first-level cache and a panel of b in the second.
  static constexpr int64_t kPanelWords = 256;
  static constexpr int64_t kPanelColumns = 192;
  // Each block widens its own panels, which at this height is about 2% of its time.
  static constexpr int64_t kMaxBlockRows = 384;

  // Rows of a that one pass of a thin product serves. Passes are of equal height, so the last may have padding.
  static constexpr int64_t kPassRows = 4;
  // The most columns of a transposed b that are finished together.
  static constexpr int64_t kPieceColumns = 1536;
  // Rows of b that are read side by side, and their greatest length. The next such sweep is fetched meanwhile.
  static constexpr int64_t kSweepRows = 16;
  static constexpr int64_t kSweepColumns = 2048;

  void widen_a() const {
    parallel_for(task_.m, task_.k, [&](int64_t begin, int64_t end) {
      const Format format = format_;
      const int64_t k = task_.k;
      for (int64_t row = begin; row < end; ++row) {
        float* to = a_.row(row);
        int64_t p = 0;
        for (; p + kPerVector <= k; p += kPerVector, to += kLanes) {
          store_words(to, format.left(row, p, kPerVector));
        }
        if (p < k) {
          store_words(to, format.left(row, p, k - p));
        }
      }
    });
    std::memset(a_.row(task_.m), 0, (round_up(task_.m, pass_rows_) - task_.m) * stride_ * sizeof(float));
  }

  // Many rows. Each thread computes whole blocks of the output, a panel wide.
  void multiply_panels() const {
    const int64_t rows = round_up(divide_up(task_.m, divide_up(task_.m, kMaxBlockRows)), kTileRows);
    const int64_t columns = piece_width(kPanelColumns, kTileColumns);
    const int64_t across = divide_up(task_.n, columns);
    const int64_t blocks = divide_up(task_.m, rows) * across;
    // Equal steps, so that no last one is too shallow to pay for its pass over the sums.
    const int64_t step = round_up(divide_up(task_.k, divide_up(task_.k, kPanelWords * kPerWord)), kPerVector);
    const bool one_step = step >= task_.k;
    const PerThread<float> panels(blocks, columns * padded_stride(kPanelWords));
    const PerThread<float> all_sums(blocks, (one_step ? kTileRows : rows) * padded_stride(columns));
    parallel_for(blocks, rows * columns * task_.k / kProductsPerElement, [&](int64_t begin, int64_t end) {
      const Panel<> panel{panels.mine(), padded_stride(kPanelWords)};
      const Panel<> block_sums{all_sums.mine(), padded_stride(columns)};
      for (int64_t index = begin; index < end; ++index) {
        const int64_t top = index / across * rows;
        const int64_t first = index % across * columns;
        const int64_t width = smaller(columns, task_.n - first);
        for (int64_t p = 0; p < task_.k; p += step) {
          const Block part{p, smaller(step, task_.k - p), first, width};
          task_.b.transposed ? widen_columns(format_, part, panel) : widen_rows(format_, part, panel);
          for (int64_t i = top; i < smaller(top + rows, task_.m); i += kTileRows) {
            const Strip strip{smaller(kTileRows, task_.m - i), width, divide_up(part.rows, kPerWord)};
            const Panel<> sums = block_sums.from(one_step ? 0 : i - top);
            Format::multiply({a_.row(i) + p / kPerWord, stride_}, panel, strip, sums, /*add=*/p > 0);
            if (p + step >= task_.k) {
              apply_epilogue<Words>(task_, {i, strip.rows, first, width}, sums);
            }
          }
        }
      }
    });
  }

  // The width, a multiple of `unit` and at most `limit`, that gives each thread as many pieces of the columns.
  int64_t piece_width(int64_t limit, int64_t unit) const {
    return round_up(divide_up(task_.n, round_up(divide_up(task_.n, limit), thread_count())), unit);
  }

  static float* panel_at(const Panel<> panel, uint64_t word, uint64_t column) {
    return panel.data + (column / kTileColumns * panel.stride + word) * kTileColumns + column % kTileColumns;
  }

  [[gnu::noinline, gnu::flatten]] static void widen_rows(const Format b, const Block part, const Panel<> panel) {
    for (int64_t i = 0; i < part.rows; i += kPerWord) {
      const int64_t p = part.first_row + i;
      const int64_t group = p / b.group;
      for_each_vector(part.columns, [&](int64_t j, int64_t count) {
        prefetch_rows(b, p, part.first_column + j);
        store_words(panel_at(panel, i / kPerWord, j), b.across(p, part.first_column + j, group, count));
      });
    }
  }

  [[gnu::noinline, gnu::flatten]] static void widen_columns(const Format b, const Block part, const Panel<> panel) {
    const auto widen_square = [&](int64_t i, int64_t j, int64_t rows, int64_t columns) {
      const int64_t p = part.first_row + i;
      const int64_t group = p / b.group;
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int64_t column = part.first_column + j + smaller(lane, columns - 1);
        prefetch_ahead(b.address(column, p), kLanes * b.matrix.line_bytes);
        square[lane] = bit_cast<Vec>(b.along(p, column, group, rows));
      }
      transpose(square);
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        store_words(panel_at(panel, i / kPerWord + lane, j), square[lane]);
      }
    };
    for (int64_t j = 0; j < part.columns; j += kLanes) {
      int64_t i = 0;
      for (; j + kLanes <= part.columns && i + kPerVector <= part.rows; i += kPerVector) {
        widen_square(i, j, kPerVector, kLanes);
      }
      for (; i < part.rows; i += kPerVector) {
        widen_square(i, j, smaller(kPerVector, part.rows - i), smaller(kLanes, part.columns - j));
      }
    }
  }

  NPU_INLINE static void prefetch_rows(const Format& b, int64_t p, int64_t column) {
    for (int64_t i = 0; i < kPerWord; ++i) {
      prefetch_ahead(b.address(p, column), (kSweepRows + i) * b.matrix.line_bytes);
    }
  }

  // Few rows, and b is stored by columns: each output is a dot product, for which b is read once, where it lies.
  void multiply_columns() const {
    const int64_t columns = piece_width(kPieceColumns, 48);
    const int64_t pieces = divide_up(task_.n, columns);
    const PerThread<float> all_sums(pieces, round_up(task_.m, pass_rows_) * padded_stride(columns));
    parallel_for(pieces, columns * task_.k, [&](int64_t begin, int64_t end) {
      const Panel<> sums{all_sums.mine(), padded_stride(columns)};
      for (int64_t first = begin * columns; first < end * columns; first += columns) {
        const Block piece{0, task_.k, first, smaller(columns, task_.n - first)};
        with_constant<kPassRows>(pass_rows_, [&](auto rows) { dot_columns<rows>(piece, sums); });
        apply_epilogue<Words>(task_, {0, task_.m, first, piece.columns}, sums);
      }
    });
  }

  // A tile takes one column from each of several runs. Each run is then a long stream of memory, and the hardware
  // fetches several of those half as fast again as one.
  template <int64_t kRows>
  [[gnu::noinline, gnu::flatten]] void dot_columns(const Block piece, const Panel<> sums) const {
    constexpr int64_t kColumns = kRows <= 2 ? 4 : 3;
    const Format b = format_;
    const int64_t m = task_.m;
    const int64_t run = divide_up(piece.columns, kColumns);
    for (int64_t done = 0; done < run; ++done) {
      // Past the edge the last column is computed again.
      const auto column = [&](int64_t j) { return smaller(j * run + done, piece.columns - 1); };
      for (int64_t row = 0; row < m; row += kRows) {
        Panel<> a = a_.from(row);
        Words tile[round_up(kRows * kColumns, 4)] = {};
        const auto step = [&](uint64_t p, int64_t group, int64_t count) {
          Words right[kColumns];
#pragma GCC unroll 4
          for (int64_t j = 0; j < kColumns; ++j) {
            right[j] = b.along(p, piece.first_column + column(j), group, count);
          }
#pragma GCC unroll 4
          for (int64_t i = 0; i < kRows; ++i) {
            const Words left = load_bytes<Words>(a.row(i));
#pragma GCC unroll 4
            for (int64_t j = 0; j < kColumns; ++j) {
              tile[i * kColumns + j] = Format::multiply_add(tile[i * kColumns + j], left, right[j]);
            }
          }
          a.data += kLanes;
        };
        const int64_t whole = piece.rows / kPerVector * kPerVector;
        for (int64_t p = 0, group = 0; p < whole; ++group) {
          for (const int64_t end = smaller(whole, p + b.group); p < end; p += kPerVector) {
            step(p, group, kPerVector);
          }
        }
        if (whole < piece.rows) {
          step(whole, whole / b.group, piece.rows - whole);
        }
        float totals[round_up(kRows * kColumns, 4)];
#pragma GCC unroll 4
        for (int64_t i = 0; i < kRows * kColumns; i += 4) {
          sum_four(tile + i, totals + i);
        }
#pragma GCC unroll 12
        for (int64_t i = 0; i < kRows * kColumns; ++i) {
          std::memcpy(sums.row(row + i / kColumns) + column(i % kColumns), totals + i, sizeof(float));
        }
      }
    }
  }

  // Few rows, and b is stored by rows, which are scaled and added.
  void multiply_rows() const {
    const int64_t columns = piece_width(kSweepColumns, 64);
    const int64_t pieces = divide_up(task_.n, columns);
    const int64_t sum_count = round_up(task_.m, pass_rows_) * padded_stride(columns);
    const PerThread<float> all_sums(pieces, sum_count);
    parallel_for(pieces, columns * task_.k, [&](int64_t begin, int64_t end) {
      const Panel<> sums{all_sums.mine(), padded_stride(columns)};
      for (int64_t first = begin * columns; first < end * columns; first += columns) {
        const int64_t width = smaller(columns, task_.n - first);
        std::memset(sums.data, 0, sum_count * sizeof(float));
        for (int64_t p = 0; p < task_.k; p += kSweepRows) {
          const Block sweep{p, smaller(kSweepRows, task_.k - p), first, width};
          with_constant<kPassRows>(pass_rows_, [&](auto rows) { add_rows<rows>(sweep, sums); });
        }
        apply_epilogue<Words>(task_, {0, task_.m, first, width}, sums);
      }
    });
  }

  template <int64_t kRows>
  [[gnu::noinline, gnu::flatten]] void add_rows(const Block sweep, const Panel<> sums) const {
    const Format b = format_;
    const int64_t group = sweep.first_row / b.group;
    const auto add_tile = [&]<int64_t kVectors>(int64_t done, int64_t count) {
      const int64_t column = sweep.first_column + done;
      for (int64_t row = 0; row < task_.m; row += kRows) {
        const Panel<> a = a_.from(row);
        Words tile[kRows][kVectors] = {};
        for (int64_t p = sweep.first_row; p < sweep.first_row + sweep.rows; p += kPerWord) {
          prefetch_rows(b, p, column);
#pragma GCC unroll 8
          for (int64_t j = 0; j < kVectors; ++j) {
            const Words right = b.across(p, column + j * kLanes, group, count);
#pragma GCC unroll 4
            for (int64_t i = 0; i < kRows; ++i) {
              const Words left = splat_word<Words>(a.row(i) + static_cast<uint64_t>(p) / kPerWord);
              tile[i][j] = Format::multiply_add(tile[i][j], left, right);
            }
          }
        }
#pragma GCC unroll 4
        for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
          for (int64_t j = 0; j < kVectors; ++j) {
            float* to = sums.row(row + i) + done + j * kLanes;
            store_words(to, load_bytes<Words>(to) + tile[i][j]);
          }
        }
      }
    };
    // Eight sums, in a tile no wider than the cache line that is fetched for it.
    constexpr int64_t kWidth = 8 / kRows * kLanes > 64 ? 64 : 8 / kRows * kLanes;
    int64_t done = 0;
    for (; done + kWidth <= sweep.columns; done += kWidth) {
      add_tile.template operator()<kWidth / kLanes>(done, kLanes);
    }
    for (; done < sweep.columns; done += kLanes) {
      add_tile.template operator()<1>(done, smaller(kLanes, sweep.columns - done));
    }
  }

  const QuantGemm& task_;
  Format format_;
  int64_t pass_rows_;
  int64_t stride_;
  Scratch scratch_;
  Panel<> a_;
};

}  // namespace
}  // namespace torch_npu::kernels
