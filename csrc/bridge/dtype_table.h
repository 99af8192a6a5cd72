// The dtypes that a 910B takes and PyTorch's own kernels refuse or compute less precisely, by kind.
#pragma once

#include <c10/core/ScalarType.h>

#include <initializer_list>
#include <string_view>
#include <vector>

namespace torch_npu {

class Dtypes {
 public:
  constexpr Dtypes() = default;
  constexpr Dtypes(std::initializer_list<c10::ScalarType> members) {
    for (const c10::ScalarType member : members) {
      bits_ |= bit(member);
    }
  }

  constexpr bool has(c10::ScalarType dtype) const { return (bits_ & bit(dtype)) != 0; }

  constexpr Dtypes operator|(Dtypes other) const {
    other.bits_ |= bits_;
    return other;
  }

 private:
  static_assert(static_cast<int>(c10::ScalarType::NumOptions) <= 64);
  static constexpr uint64_t bit(c10::ScalarType dtype) { return uint64_t{1} << static_cast<unsigned>(dtype); }

  uint64_t bits_ = 0;
};

constexpr Dtypes kHalves{c10::kHalf, c10::kBFloat16};
constexpr Dtypes kChipFloats = kHalves | Dtypes{c10::kFloat};

// What the chip adds to one operator. Its operands are the tensors that hold values, as opposed to indices and masks.
struct Allowance {
  Dtypes widened;  // operands that are computed in fp32 if half, else in fp64, and converted back once

  std::string_view selector;  // an argument that selects elements: an index, which becomes int64, or a bool "mask"
  Dtypes selector_dtypes;

  bool mixes_floats = false;     // operands may differ among kChipFloats, and are then computed in fp32
  bool mixes_bool = false;       // a bool operand beside a number counts as 0 or 1
  bool converts_out = false;     // an out= tensor may be any of kChipFloats
  bool fp32_parameters = false;  // the kernel itself takes half activations with fp32 parameters

  // The argument whose dtype each result takes. By default it is the operands' promoted dtype; "fp32" stays wide.
  std::vector<std::string_view> results;
};

// For an ATen operator, named without its namespace. Null for most. An entry also covers the in-place form.
const Allowance* find_allowance(std::string_view name);

}  // namespace torch_npu
