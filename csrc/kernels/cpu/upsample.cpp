#include "kernels/upsample.h"

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// When a vector of outputs reads at most a vector of inputs, as in any upscaling, it is one load and a permute.
template <class T>
void stretch_row(const UpsampleAxis& width, const T* input, T* output) {
  int64_t i = 0;
  for (; kIsa != Isa::kBaseline && i + kLanes <= width.output; i += kLanes) {
    const int32_t first = width.source[i];
    if (width.source[i + kLanes - 1] - first >= kLanes) {
      break;
    }
    const Vec window = load(input + first, smaller(width.input - first, kLanes));
    store(output + i, permute(window, window, load_ints(width.source + i) - first));
  }
  for (; i < width.output; ++i) {
    output[i] = input[width.source[i]];
  }
}

}  // namespace

template <>
void run<kIsa>(const Upsample& task) {
  const UpsampleShape& shape = task.shape;
  const int64_t width = shape.width.output;
  with_element_type(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.planes * shape.depth.output * shape.height.output, width, [&](int64_t begin, int64_t end) {
      int64_t h = begin % shape.height.output;
      int64_t d = begin / shape.height.output % shape.depth.output;
      int64_t plane = begin / shape.height.output / shape.depth.output;
      int64_t previous = -1;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t source =
            (plane * shape.depth.input + shape.depth.source[d]) * shape.height.input + shape.height.source[h];
        T* output = static_cast<T*>(task.output) + row * width;
        if (source == previous) {
          std::memcpy(output, output - width, width * sizeof(T));
        } else {
          stretch_row(shape.width, static_cast<const T*>(task.input) + source * shape.width.input, output);
        }
        previous = source;
        if (++h == shape.height.output) {
          h = 0;
          d = d + 1 == shape.depth.output ? 0 : d + 1;
          plane += d == 0 ? 1 : 0;
        }
      }
    });
  });
}

}  // namespace torch_npu::kernels
