#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
struct __half {
  _Float16 value;
};

struct __half2 {
  __half x;
  __half y;
};

inline float __half2float(__half half) { return static_cast<float>(half.value); }

inline __half2 __floats2half2_rn(float x, float y) { return {{static_cast<_Float16>(x)}, {static_cast<_Float16>(y)}}; }
// NOLINTEND(bugprone-reserved-identifier)
