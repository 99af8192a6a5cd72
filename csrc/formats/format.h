// Ascend's storage formats and the rules that choose one.
#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <optional>
#include <string_view>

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
std::optional<Format> find_format(std::string_view name);

// The dense format that a private one unpacks to. A base format is its own.
Format base_format(Format format);
inline bool is_private(Format format) { return base_format(format) != format; }

// The fewest dimensions that a format can lay out.
size_t min_rank(Format format);

// The label of a fresh tensor.
inline Format default_format(size_t rank) {
  return rank == 4 ? Format::kNCHW : rank == 5 ? Format::kNCDHW : Format::kND;
}

// The format that an allocation of shape `sizes` gets when it asks for `wanted`.
Format format_for_shape(const char* op, Format wanted, c10::IntArrayRef sizes);

// torch.npu.config.allow_internal_format.
void allow_internal_formats(bool allow);

// What a cast to `wanted` gives: while private formats are not allowed, the base format and one warning.
Format permitted_format(Format wanted);

}  // namespace torch_npu
