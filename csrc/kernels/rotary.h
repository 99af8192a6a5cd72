// A rotary embedding turns pairs of a row's elements:  y1 = x1 * cos1 - x2 * sin1,  y2 = x2 * cos2 + x1 * sin2.
#pragma once

#include "kernels/launch.h"
#include "kernels/survey.h"

namespace torch_npu::kernels {

// Where pair i of a row of 2h elements lies.
enum class Pairing : uint8_t {
  kHalves,      // at i and h + i
  kNeighbours,  // at 2i and 2i + 1
  kUnzipped,    // as neighbours in x, but as halves in cos, sin and y
};

// Rows of `width` contiguous elements, visited in the order of their dimensions. y may be x, unless it is unzipped.
struct Rotary {
  static constexpr int64_t kDims = 4;

  struct Dim {
    int64_t size = 1;
    int64_t x = 0;  // this and the rest are strides
    int64_t cos = 0;
    int64_t sin = 0;
    int64_t y = 0;
  };

  Dtype dtype;
  Pairing pairing;
  bool transposed;  // applies the transpose of the linear map, which is its gradient; not for kUnzipped
  int64_t width;
  Dim dims[kDims];
  const void* x;
  const void* cos;
  const void* sin;
  void* y;
};

// Row i of dcos and dsin, which are contiguous, sums over the rows of dy and x that start at starts[i] + terms[j].
struct RotaryTableGradient {
  Dtype dtype;
  Pairing pairing;  // not kUnzipped
  int64_t width;
  int64_t rows;
  const int64_t* starts;
  int64_t term_count;
  const int64_t* terms;
  const void* dy;
  const void* x;
  void* dcos;
  void* dsin;
};

// Turns the first `width` elements of each head of a query and a key, by the cache's rows at the token's positions.
struct CachedRotary {
  // [tokens, count, head_size], with contiguous heads. y is either x, or contiguous.
  struct Heads {
    int64_t count;
    int64_t token_stride;
    int64_t head_stride;
    const void* x;
    void* y;
  };

  Dtype dtype;
  bool float_cache;  // or else it is of `dtype`
  Pairing pairing;   // not kUnzipped
  int64_t tokens;
  int64_t head_size;
  int64_t width;
  int64_t axes;
  const int64_t* positions;   // [axes, tokens], each a row of the cache
  const float* axis_of_pair;  // [width / 2]; unused if there is one axis
  const void* cache;          // [rows, width]: a cosine for each pair, then a sine
  Heads operands[2];
};

// On a GPU the positions come from a survey, and nothing is written if that refused one.
struct SurveyedRotary {
  CachedRotary rotary;
  const Findings* findings;
};

}  // namespace torch_npu::kernels
