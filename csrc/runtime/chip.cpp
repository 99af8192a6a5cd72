#include "runtime/chip.h"

#include <c10/util/Exception.h>

#include <array>

#include "runtime/settings.h"

namespace torch_npu {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Public property dumps give the figures of the B2C, B3, 9382 and 310P3, and the B4's memory.
// The other figures are those of the nearest of these chips.
constexpr std::array kChips = {
    Chip{"Ascend910B1", 220, 62420 * kMiB, 24, 48, 192 * kMiB, false},
    Chip{"Ascend910B2", 221, 62420 * kMiB, 24, 48, 192 * kMiB, false},
    Chip{"Ascend910B2C", 222, 62420 * kMiB, 24, 48, 192 * kMiB, false},
    Chip{"Ascend910B3", 223, 62420 * kMiB, 20, 40, 192 * kMiB, false},
    Chip{"Ascend910B4", 224, 30208 * kMiB, 20, 40, 192 * kMiB, false},
    Chip{"Ascend910B4-1", 225, 62420 * kMiB, 20, 40, 192 * kMiB, false},
    Chip{"Ascend910_9382", 253, 62740 * kMiB, 24, 48, 192 * kMiB, false},
    Chip{"Ascend310P3", 202, 44280 * kMiB, 8, 7, 16 * kMiB, true},
};

const Chip& find_chip(const std::string& name) {
  const std::string wanted = fold_setting(name);
  std::string known;
  for (const Chip& candidate : kChips) {
    const std::string folded = fold_setting(candidate.name);
    if (folded == wanted || folded == "ascend" + wanted) {
      return candidate;
    }
    known.append(known.empty() ? "" : ", ").append(candidate.name);
  }
  TORCH_CHECK_VALUE(false, "TORCH_NPU_CHIP: expected one of ", known, ", but got '", name, "'");
}

}  // namespace

const Chip& chip() {
  static const Chip& selected = find_chip(read_setting("TORCH_NPU_CHIP").value_or("Ascend910B3"));
  return selected;
}

}  // namespace torch_npu
