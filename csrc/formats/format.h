// Ascend's storage formats and the rules that choose one.
#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>

namespace torch_npu {

// The values are CANN's. Base formats are labels on dense data; private ones are laid out in blocks.
enum class Format : int8_t {
  kNCHW = 0,
  kNHWC = 1,
  kND = 2,
  kNC1HWC0 = 3,
  kFractalZ = 4,
  kNDHWC = 27,
  kFractalNZ = 29,
  kNCDHW = 30,
  kNDC1HWC0 = 32,
  kFractalZ3D = 33,
};

Format parse_format(const char* op, int64_t id);
const char* format_name(Format format);

// The dense format that a private one unpacks to. A base format is its own.
Format base_format(Format format);
inline bool is_private(Format format) { return base_format(format) != format; }

// The label of a fresh tensor.
inline Format default_format(size_t rank) {
  return rank == 4 ? Format::kNCHW : rank == 5 ? Format::kNCDHW : Format::kND;
}

// The format that an allocation of shape `sizes` gets when it asks for `wanted`.
Format format_for_shape(const char* op, Format wanted, c10::IntArrayRef sizes);

// torch.npu.config.allow_internal_format. While it is off, casts give the base format instead.
bool internal_formats_allowed();
void allow_internal_formats(bool allow);

}  // namespace torch_npu
