// The order of a tensor's dimensions, spelled as Ascend's pages spell it: B is the batch, S the positions, T the packed
// positions of all sequences, N the heads, D their size, and H the last two merged.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <string_view>

#include "ops/common.h"

namespace torch_npu::ops::attention {

// Upstream reads a layout's name whatever its case and spaces.
inline std::string canonical_layout(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isspace(letter) != 0; });
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return name;
}

struct Extents {
  c10::SymInt batch = 1;
  c10::SymInt heads = 1;
  c10::SymInt positions = 1;
  c10::SymInt size = 1;
};

struct Axes {
  std::string_view letters;

  bool packed() const { return letters.find('T') != std::string_view::npos; }

  bool merges_heads() const { return letters.back() == 'H'; }

  // The dimension of the first of these letters that the layout has.
  int64_t find(std::string_view any) const { return static_cast<int64_t>(letters.find_first_of(any)); }

  // Checks that the tensor has these axes and a positive number of `heads`. Without a B, the batch is 1.
  Extents measure(const char* op, const char* name, const Tensor& tensor, int64_t heads) const {
    TORCH_CHECK(tensor.dim() == std::ssize(letters), op, ": expected ", name, " to have the dimensions ", letters,
                ", but got shape ", tensor.sym_sizes());
    Extents extents{.heads = heads};
    bool has_heads = true;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const c10::SymInt size = tensor.sym_size(dim);
      if (letters[dim] == 'H') {
        has_heads = size % heads == 0;
        extents.size = size / heads;
      } else if (letters[dim] == 'N') {
        has_heads = size == heads;
      } else {
        extents.*extent_of(letters[dim]) = size;
      }
    }
    TORCH_CHECK(has_heads, op, ": expected ", name, " to hold ", heads, " heads in the layout ", letters,
                ", but got shape ", tensor.sym_sizes());
    return extents;
  }

  c10::SymDimVector shape(const Extents& extents) const {
    c10::SymDimVector sizes;
    for (const char letter : letters) {
      sizes.push_back(letter == 'H' ? extents.heads * extents.size : extents.*extent_of(letter));
    }
    return sizes;
  }

  // A measured tensor as [B, heads, positions, size]. Without a B, it is repeated for each of the `sequences`.
  Tensor view(const Tensor& tensor, int64_t heads, int64_t sequences = 1) const {
    std::array<int64_t, 4> sizes = {sequences, heads, 1, 1};
    std::array<int64_t, 4> strides = {};
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const size_t axis = letters[dim] == 'T'   ? 2
                          : letters[dim] == 'H' ? 3
                                                : std::string_view("BNSD").find(letters[dim]);
      sizes[axis] = tensor.size(dim);
      strides[axis] = tensor.stride(dim);
    }
    if (merges_heads()) {
      sizes[3] /= heads;
      strides[1] = sizes[3] * strides[3];
    }
    return tensor.as_strided(sizes, strides);
  }

 private:
  static c10::SymInt Extents::* extent_of(char letter) {
    switch (letter) {
      case 'B':
        return &Extents::batch;
      case 'N':
        return &Extents::heads;
      case 'D':
        return &Extents::size;
      default:
        return &Extents::positions;
    }
  }
};

}  // namespace torch_npu::ops::attention
