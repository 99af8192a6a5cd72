#include "formats/format.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/chip.h"
#include "runtime/warning.h"

namespace torch_npu {
namespace {

struct FormatInfo {
  Format format;
  Format base;
  const char* name;
};

constexpr std::array kFormats = {
    FormatInfo{Format::kND, Format::kND, "ND"},
    FormatInfo{Format::kNCHW, Format::kNCHW, "NCHW"},
    FormatInfo{Format::kNCDHW, Format::kNCDHW, "NCDHW"},
    FormatInfo{Format::kNHWC, Format::kNHWC, "NHWC"},
    FormatInfo{Format::kNDHWC, Format::kNDHWC, "NDHWC"},
    FormatInfo{Format::kNC1HWC0, Format::kNCHW, "NC1HWC0"},
    FormatInfo{Format::kFractalZ, Format::kNCHW, "FRACTAL_Z"},
    FormatInfo{Format::kFractalNZ, Format::kND, "FRACTAL_NZ"},
    FormatInfo{Format::kNDC1HWC0, Format::kNCDHW, "NDC1HWC0"},
    FormatInfo{Format::kFractalZ3D, Format::kNCDHW, "FRACTAL_Z_3D"},
};

const FormatInfo& info(Format format) { return *std::ranges::find(kFormats, format, &FormatInfo::format); }

enum class Allowed { kChipDefault, kYes, kNo };
std::atomic<Allowed> allowed{Allowed::kChipDefault};

}  // namespace

Format parse_format(const char* op, int64_t id) {
  for (const FormatInfo& known : kFormats) {
    if (static_cast<int64_t>(known.format) == id) {
      return known.format;
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(id < 50 || id > 54, op, ": the FRACTAL_NZ_C0 formats are not implemented, but got ", id);
  TORCH_CHECK(false, op, ": unknown format type: expected one of 0, 1, 2, 3, 4, 27, 29, 30, 32, 33, but got ", id);
}

const char* format_name(Format format) { return info(format).name; }

std::optional<Format> find_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &FormatInfo::name);
  return found != kFormats.end() ? std::optional(found->format) : std::nullopt;
}

Format base_format(Format format) { return info(format).base; }

size_t min_rank(Format format) {
  return !is_private(format) ? 0 : base_format(format) == Format::kNCDHW ? 5 : format == Format::kFractalNZ ? 2 : 1;
}

Format format_for_shape(const char* op, Format wanted, c10::IntArrayRef sizes) {
  const size_t rank = sizes.size();
  const auto need_rank = [&](bool holds, const char* expected) {
    TORCH_CHECK(holds, op, ": shape ", sizes, " cannot convert to ", format_name(wanted), ", which needs ", expected);
    return wanted;
  };
  if (rank == 0) {
    return Format::kND;
  }
  switch (wanted) {
    case Format::kND:
    case Format::kNCHW:
      return rank == 4 ? Format::kNCHW : Format::kND;
    case Format::kNCDHW:
      return default_format(rank);
    case Format::kNHWC:
      return need_rank(rank == 4, "4 dimensions");
    case Format::kFractalNZ:
      return rank < 2 ? Format::kND : wanted;
    case Format::kNDHWC:
    case Format::kNDC1HWC0:
    case Format::kFractalZ3D:
      return need_rank(rank >= 5, "5 dimensions");
    case Format::kNC1HWC0:
    case Format::kFractalZ:
      break;
  }
  return wanted;
}

Format permitted_format(Format wanted) {
  const Allowed setting = allowed.load();
  if (!is_private(wanted) ||
      (setting == Allowed::kChipDefault ? chip().allows_internal_format : setting == Allowed::kYes)) {
    return wanted;
  }
  if (static std::atomic_flag warned; !warned.test_and_set()) {
    warn("Cannot create tensor with internal format while allow_internal_format=False; the base format is used.");
  }
  return base_format(wanted);
}

void allow_internal_formats(bool allow) { allowed = allow ? Allowed::kYes : Allowed::kNo; }

}  // namespace torch_npu
