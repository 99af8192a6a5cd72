// Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray's "Fast Algorithms for Convolutional Neural Networks": a tile of
// 2 x 2 outputs takes 16 multiplications for each pair of channels instead of 36.
//   y = A^T [sum over inputs of (G w G^T) * (B^T x B)] A
// That is 16 matrix products, one for each point of a transformed tile. Larger tiles would save more, but lose a
// digit of accuracy, and carry an infinity or NaN to outputs whose windows do not hold it.
#include "kernels/winograd.h"

#include "kernels/cpu/gemm_core.h"

namespace torch_npu::kernels {
namespace {

constexpr int64_t kPoints = 16;

// A band of this many tiles and channels is turned channels-last in the second-level cache.
constexpr int64_t kBandTiles = 128;
constexpr int64_t kBandChannels = 64;

// The transformed tiles of one round stay in the last-level cache, unless that leaves too few to pay for a pass over
// the weights.
constexpr int64_t kRoundBytes = 6 << 20;
constexpr int64_t kMinRoundTiles = 256;

template <int64_t kSize>
struct Line {
  Vec at[kSize];
};

NPU_INLINE Line<4> spread_inputs(Line<4> x) {  // B^T
  return {x.at[0] - x.at[2], x.at[1] + x.at[2], x.at[2] - x.at[1], x.at[1] - x.at[3]};
}

NPU_INLINE Line<4> spread_weights(Line<3> w) {  // G
  return {w.at[0], 0.5F * (w.at[0] + w.at[2] + w.at[1]), 0.5F * (w.at[0] + w.at[2] - w.at[1]), w.at[2]};
}

NPU_INLINE Line<4> spread_outputs(Line<2> y) { return {y.at[0], y.at[0] + y.at[1], y.at[0] - y.at[1], -y.at[1]}; }  // A

NPU_INLINE Line<2> collect_outputs(Line<4> m) {  // A^T
  return {m.at[0] + m.at[1] + m.at[2], m.at[1] - m.at[2] - m.at[3]};
}

NPU_INLINE Line<3> collect_weights(Line<4> u) {  // G^T
  const Vec middle = 0.5F * (u.at[1] + u.at[2]);
  return {u.at[0] + middle, 0.5F * (u.at[1] - u.at[2]), middle + u.at[3]};
}

// Applies `f` along both axes of the square get(row, column), and hands the result to put(row, column, value).
template <int64_t kIn, int64_t kOut, class Get, class Put>
NPU_INLINE void transform(Line<kOut> (*f)(Line<kIn>), const Get& get, const Put& put) {
  Line<kOut> rows[kIn];
#pragma GCC unroll 4
  for (int64_t i = 0; i < kIn; ++i) {
    rows[i] = f([&]<int64_t... kJ>(std::integer_sequence<int64_t, kJ...>) {
      return Line<kIn>{get(i, kJ)...};
    }(std::make_integer_sequence<int64_t, kIn>()));
  }
#pragma GCC unroll 4
  for (int64_t j = 0; j < kOut; ++j) {
    const Line<kOut> column = f([&]<int64_t... kI>(std::integer_sequence<int64_t, kI...>) {
      return Line<kIn>{rows[kI].at[j]...};
    }(std::make_integer_sequence<int64_t, kIn>()));
#pragma GCC unroll 4
    for (int64_t i = 0; i < kOut; ++i) {
      put(i, j, column.at[i]);
    }
  }
}

// [kPoints, rows, channels] in floats.
struct Points {
  float* at(int64_t row, int64_t i, int64_t j) const { return data + (4 * i + j) * point_stride + row * row_stride; }
  Matrix matrix(bool transposed) const { return {data, transposed, point_stride, row_stride}; }

  float* data;
  int64_t point_stride;
  int64_t row_stride;
};

// Rows are padded to whole vectors, and points kept off each other's cache sets.
class PaddedPoints {
 public:
  PaddedPoints(int64_t rows, int64_t channels)
      : row_stride_(round_up(channels, kRun)),
        point_stride_(padded_stride(rows * row_stride_)),
        memory_(1, kPoints * point_stride_ * int64_t{sizeof(float)}) {}

  Points get() const { return {static_cast<float*>(memory_.row(0)), point_stride_, row_stride_}; }

 private:
  int64_t row_stride_;
  int64_t point_stride_;
  Scratch memory_;
};

// Tiles are counted through the images, row by row. A band is some whole rows of tiles of one image.
struct Tiling {
  template <class Float>
  Tiling(const Images<const float>& x, const Images<Float>& y)
      : down(divide_up(y.height, 2)),
        across(divide_up(y.width, 2)),
        image_bands(divide_up(down, divide_up(kBandTiles, across))),
        band_rows(divide_up(down, image_bands)),
        bands(y.batch * image_bands) {
    const int64_t tile_bytes = kPoints * (x.channels + y.channels) * int64_t{sizeof(float)};
    const int64_t wanted = divide_up(larger(kMinRoundTiles, kRoundBytes / tile_bytes), band_rows * across);
    round_bands = divide_up(bands, divide_up(bands, wanted));
  }

  int64_t first_row(int64_t band) const { return band % image_bands * band_rows; }
  int64_t rows(int64_t band) const { return smaller(band_rows, down - first_row(band)); }
  int64_t first_tile(int64_t band) const { return (band / image_bands * down + first_row(band)) * across; }
  int64_t round_tiles() const { return round_bands * band_rows * across; }

  int64_t down;
  int64_t across;
  int64_t image_bands;
  int64_t band_rows;
  int64_t bands;
  int64_t round_bands = 0;
};

// The bands that go through the transforms and the products together.
struct Round {
  Round(const Tiling& all, int64_t start)
      : tiling(all), first(start), last(smaller(start + all.round_bands, all.bands)) {}
  int64_t tiles() const { return tiling.first_tile(last) - tiling.first_tile(first); }

  const Tiling& tiling;
  int64_t first;
  int64_t last;
};

// Some channels of one band, with room for its pixels as [pixels, channels].
struct Part {
  int64_t image;
  int64_t first_row;   // of tiles, in the image
  int64_t rows;        // of tiles
  int64_t first_tile;  // in the round
  int64_t first_channel;
  int64_t channels;
  Panel<> pixels;
};

template <class Float, class Body>
void for_each_part(const Round& round, const Images<Float>& images, const Body& body) {
  const Tiling& tiling = round.tiling;
  const int64_t groups = divide_up(images.channels, kBandChannels);
  const int64_t count = (round.last - round.first) * groups;
  const int64_t floats = (2 * tiling.band_rows + 2) * images.width * padded_stride(kBandChannels);
  const PerThread<float> pixels(count, floats);
  parallel_for(count, 4 * floats, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t band = round.first + i / groups;
      const int64_t channel = i % groups * kBandChannels;
      body(Part{band / tiling.image_bands,
                tiling.first_row(band),
                tiling.rows(band),
                tiling.first_tile(band) - tiling.first_tile(round.first),
                channel,
                smaller(kBandChannels, images.channels - channel),
                {pixels.mine(), padded_stride(kBandChannels)}});
    }
  });
}

// Transforms the kSize x kSize window of each tile. Windows start `top` and `left` before the image, in zeros.
template <int64_t kSize, Line<4> (*kSpread)(Line<kSize>)>
void spread_images(const Round& round, const Images<const float> x, int64_t top, int64_t left, const Points to) {
  alignas(64) static constexpr float kZeros[kBandChannels] = {};
  const int64_t area = x.height * x.width;
  const Matrix by_pixel{x.data, !x.channels_last, x.channels * area, x.channels_last ? x.channels : area};
  for_each_part(round, x, [&](const Part part) {
    const int64_t first = larger<int64_t>(0, 2 * part.first_row - top);
    const int64_t last = smaller(x.height, 2 * (part.first_row + part.rows - 1) - top + kSize);
    widen_left(Lines<float>(by_pixel, part.image),
               {first * x.width, (last - first) * x.width, part.first_channel, part.channels}, part.pixels);
    int64_t tile = part.first_tile;
    for (int64_t row = part.first_row; row < part.first_row + part.rows; ++row) {
      for (int64_t column = 0; column < round.tiling.across; ++column, ++tile) {
        const float* window[kSize][kSize];
        for (int64_t i = 0; i < kSize; ++i) {
          for (int64_t j = 0; j < kSize; ++j) {
            const int64_t h = 2 * row - top + i;
            const int64_t w = 2 * column - left + j;
            const bool inside = h >= first && h < last && w >= 0 && w < x.width;
            window[i][j] = inside ? part.pixels.row((h - first) * x.width + w) : kZeros;
          }
        }
        for (int64_t c = 0; c < part.channels; c += kLanes) {
          transform(
              kSpread, [&](int64_t i, int64_t j) { return load(window[i][j] + c); },
              [&](int64_t i, int64_t j, Vec v) { store(to.at(tile, i, j) + part.first_channel + c, v); });
        }
      }
    }
  });
}

template <class Float>
void spread_input(const Round& round, const Images<const float>& x, const Images<Float>& y, const Points& to) {
  spread_images<4, spread_inputs>(round, x, (y.height + 2 - x.height) / 2, (y.width + 2 - x.width) / 2, to);
}

void collect_images(const Round& round, const Points from, const float* bias, const Images<float> y) {
  const int64_t area = y.height * y.width;
  for_each_part(round, y, [&](const Part part) {
    int64_t tile = part.first_tile;
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t column = 0; column < round.tiling.across; ++column, ++tile) {
        for_each_vector(part.channels, [&](int64_t c, int64_t count) {
          const Vec shift = bias != nullptr ? load(bias + part.first_channel + c, count) : Vec{};
          transform(
              collect_outputs,
              [&](int64_t i, int64_t j) { return load(from.at(tile, i, j) + part.first_channel + c, count); },
              [&](int64_t i, int64_t j, Vec v) {
                if (2 * column + j < y.width) {
                  store(part.pixels.row((2 * row + i) * y.width + 2 * column + j) + c, v + shift);
                }
              });
        });
      }
    }
    const int64_t first = 2 * part.first_row * y.width;
    const int64_t pixels = smaller(2 * part.rows * y.width, area - first);
    const int64_t stride = y.channels_last ? y.channels : area;
    float* corner = y.data + part.image * y.channels * area +
                    (y.channels_last ? first * stride + part.first_channel : part.first_channel * stride + first);
    visit_block(part.pixels.matrix(/*transposed=*/!y.channels_last),
                y.channels_last ? Block{0, pixels, 0, part.channels} : Block{0, part.channels, 0, pixels},
                [=](int64_t i, int64_t j, Vec v, int64_t count) { store(corner + i * stride + j, v, count); });
  });
}

// Calls body(input, output, count, tap) for each vector of outputs of each input. tap(lane, i, j) is one weight.
template <class Float, class Body>
void for_each_filter(const Filters<Float> filters, int64_t inputs, int64_t outputs, const Body& body) {
  // Sixteen inputs at a time use whole cache lines of the filters, whichever way they are stored.
  parallel_for(divide_up(inputs, kRun), kPoints * kRun * outputs, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      for_each_vector(outputs, [&](int64_t output, int64_t count) {
        for (int64_t input = block * kRun; input < smaller(inputs, (block + 1) * kRun); ++input) {
          Float* first = filters.data + output * filters.output_stride + input * filters.input_stride;
          body(input, output, count, [=](int64_t lane, int64_t i, int64_t j) -> Float& {
            return first[lane * filters.output_stride + i * filters.row_stride + j * filters.column_stride];
          });
        }
      });
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Winograd& task) {
  const int64_t inputs = task.x.channels;
  const int64_t outputs = task.y.channels;
  const PaddedPoints weights(inputs, outputs);
  for_each_filter(task.weight, inputs, outputs,
                  [to = weights.get()](int64_t input, int64_t output, int64_t count, const auto& tap) {
                    transform(
                        spread_weights,
                        [&](int64_t i, int64_t j) {
                          return from_lanes([&](int64_t lane) { return lane < count ? tap(lane, i, j) : 0.0F; });
                        },
                        [&](int64_t i, int64_t j, Vec v) { store(to.at(input, i, j) + output, v); });
                  });

  const Tiling tiling(task.x, task.y);
  const PaddedPoints tiles(tiling.round_tiles(), inputs);
  const Scratch products(1, kPoints * tiling.round_tiles() * outputs * int64_t{sizeof(float)});
  for (int64_t band = 0; band < tiling.bands; band += tiling.round_bands) {
    const Round round(tiling, band);
    const Points sums{static_cast<float*>(products.row(0)), round.tiles() * outputs, outputs};
    spread_input(round, task.x, task.y, tiles.get());
    run<kIsa>(Gemm{.dtype = Dtype::kFloat,
                   .batch = kPoints,
                   .m = round.tiles(),
                   .n = outputs,
                   .k = inputs,
                   .a = tiles.get().matrix(/*transposed=*/false),
                   .b = weights.get().matrix(/*transposed=*/false),
                   .addend = {},
                   .alpha = 1,
                   .beta = 0,
                   .out = sums.data});
    collect_images(round, sums, task.bias, task.y);
  }
}

// dw = G^T [sum over tiles of (B^T x B) * (A dy A^T)] G
template <>
void run<kIsa>(const WinogradWeightGradient& task) {
  const int64_t inputs = task.x.channels;
  const int64_t outputs = task.dy.channels;
  const Tiling tiling(task.x, task.dy);
  const PaddedPoints tiles(tiling.round_tiles(), inputs);
  const PaddedPoints grads(tiling.round_tiles(), outputs);
  const Scratch products(1, kPoints * inputs * outputs * int64_t{sizeof(float)});
  const Points sums{static_cast<float*>(products.row(0)), inputs * outputs, outputs};
  for (int64_t band = 0; band < tiling.bands; band += tiling.round_bands) {
    const Round round(tiling, band);
    spread_input(round, task.x, task.dy, tiles.get());
    spread_images<2, spread_outputs>(round, task.dy, 0, 0, grads.get());
    run<kIsa>(Gemm{.dtype = Dtype::kFloat,
                   .batch = kPoints,
                   .m = inputs,
                   .n = outputs,
                   .k = round.tiles(),
                   .a = tiles.get().matrix(/*transposed=*/true),
                   .b = grads.get().matrix(/*transposed=*/false),
                   .addend = band > 0 ? sums.matrix(/*transposed=*/false) : Matrix{},
                   .alpha = 1,
                   .beta = 1,
                   .out = sums.data});
  }
  for_each_filter(task.dweight, inputs, outputs, [=](int64_t input, int64_t output, int64_t count, const auto& tap) {
    transform(
        collect_weights, [&](int64_t i, int64_t j) { return load(sums.at(input, i, j) + output, count); },
        [&](int64_t i, int64_t j, Vec v) {
          for (int64_t lane = 0; lane < count; ++lane) {
            tap(lane, i, j) = v[lane];
          }
        });
  });
}

}  // namespace torch_npu::kernels
