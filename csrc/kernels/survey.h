// Validating row numbers where they lie, on a GPU.
#pragma once

#include <cstdint>

namespace torch_npu::kernels {

struct Findings {
  uint32_t refused;   // not zero if an index is outside [first, last]
  uint32_t repeated;  // not zero if two name one row
  uint32_t named;     // how many name a row
};

// On the GPU, for the kernels that follow.
struct Survey {
  const int64_t* rows;        // each index, or -1 if it names no row
  const uint8_t* superseded;  // whether a later index names the same row
  const Findings* findings;
};

// `use` enqueues the kernels that read the indices. They go in before the host waits, and it waits only for the
// survey, so that the GPU has work meanwhile. They must therefore be safe whatever is found.
struct SurveyIndices {
  const void* indices;
  bool int64;     // or else int32
  int64_t count;  // at least 1
  int64_t first;
  int64_t last;
  int64_t rows;        // an index in [0, rows) names a row
  bool finds_repeats;  // without it, `repeated` and `superseded` stay zero
  void (*use)(const void* context, const Survey& survey);
  const void* context;
  Findings* findings;  // on the host, or null not to wait
};

}  // namespace torch_npu::kernels
