// Nearest-exact upsampling of [batch, channels, spatial...] with one to three spatial dimensions.
#include "kernels/upsample.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "kernels/formulas.h"
#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using Scale = std::optional<double>;
using Sources = std::vector<int32_t>;

// The kernels index an axis, plus a little padding, with 32 bits.
constexpr int64_t kMaxAxis = 1 << 30;

using Axis = kernels::UpsampleBySteps::Axis;

// The input that each output copies.
Sources source_indices(const Axis& axis) {
  const float step = axis.step;
  const auto last = static_cast<int32_t>(axis.input - 1);
  Sources sources(axis.output);
  const auto count = static_cast<int32_t>(axis.output);
#pragma omp simd
  for (int32_t i = 0; i < count; ++i) {
    sources[i] = kernels::nearest_exact_source(i, step, last);
  }
  return sources;
}

void launch_on_cpu(const kernels::UpsampleBySteps& task) {
  const Sources depth = source_indices(task.depth);
  const Sources height = source_indices(task.height);
  const Sources width = source_indices(task.width);
  const auto listed = [](const Axis& axis, const Sources& sources) {
    return kernels::UpsampleAxis{axis.input, axis.output, sources.data()};
  };
  const kernels::UpsampleShape shape{task.dtype, task.planes, listed(task.depth, depth), listed(task.height, height),
                                     listed(task.width, width)};
  task.backward ? kernels::launch(kernels::UpsampleBackward{shape, task.from, task.to})
                : kernels::launch(kernels::Upsample{shape, task.from, task.to});
}

// One call, in either direction. `from` is the input going forward and the output's gradient going backward.
struct Resize {
  bool backward;
  const Tensor& from;
  c10::SymIntArrayRef input_size;   // with batch and channels
  c10::SymIntArrayRef output_size;  // spatial only
  c10::SmallVector<Scale, 3> scales;

  Tensor output() const {
    const size_t rank = scales.size();
    const std::string name = c10::str("_upsample_nearest_exact", rank, backward ? "d_backward" : "d");
    const char* op = name.c_str();
    if (backward || from.scalar_type() != at::kByte) {
      check_floating(op, backward ? "grad_output" : "self", from);
    }
    TORCH_CHECK(input_size.size() == rank + 2 && output_size.size() == rank, op, ": expected an input of ", rank + 2,
                " dimensions and ", rank, " output sizes, but got ", input_size, " and ", output_size);
    for (size_t i = 0; i < rank; ++i) {
      const auto fits = [](const c10::SymInt& size) {
        return size > 0 && size.maybe_as_int().value_or(kMaxAxis) <= kMaxAxis;
      };
      TORCH_CHECK(fits(input_size[i + 2]) && fits(output_size[i]), op,
                  ": Input and output sizes should be greater than 0 and at most 2^30, but got ", input_size, " and ",
                  output_size);
    }
    c10::SymDimVector resized(input_size.slice(0, 2));
    resized.append(output_size.begin(), output_size.end());
    if (backward) {
      check_shape(op, "grad_output", from, resized);
    }
    const c10::SymIntArrayRef sizes = backward ? input_size : resized;
    check_output_size(op, sizes);
    return at::empty_symint(sizes, from.options(), from.suggest_memory_format());
  }

  // Counted from the end, so that lower ranks have leading axes of 1.
  Axis axis(int64_t dim) const {
    const int64_t i = dim + std::ssize(scales);
    if (i < 0) {
      return {1, 1, 1};
    }
    const int64_t input = input_size[i + 2].expect_int();
    const int64_t output = output_size[i].expect_int();
    const double scale = scales[i].value_or(0);
    return {input, output,
            scale > 0 ? static_cast<float>(1 / scale) : static_cast<float>(input) / static_cast<float>(output)};
  }

  // A selection along each axis, or its adjoint.
  Tensor plain() const { return fill_plainly(output()); }

  Tensor fill_plainly(const Tensor& result) const {
    if (result.numel() == 0) {
      return result;
    }
    Tensor data = backward ? widen(from) : from;
    // Shrinking axes go first, so that no intermediate is larger than both ends.
    for (const bool shrinking : {true, false}) {
      for (int64_t dim = 2; dim < from.dim(); ++dim) {
        if ((result.size(dim) < from.size(dim)) == shrinking) {
          const Tensor index = at::tensor(source_indices(axis(dim - from.dim()))).to(from.device(), at::kLong);
          c10::DimVector sizes(data.sizes());
          sizes[dim] = result.size(dim);
          data =
              backward ? at::zeros(sizes, data.options()).index_add_(dim, index, data) : data.index_select(dim, index);
        }
      }
    }
    return result.copy_(data);
  }

  Tensor tuned() const {
    Tensor result = output();
    const auto dtype = kernel_dtype(from);
    if (!dtype || result.numel() == 0) {
      return fill_plainly(result);
    }
    const Tensor source = from.contiguous();
    const Tensor target = result.is_contiguous() ? result : new_output(result, result.sym_sizes());
    const kernels::UpsampleBySteps task{*dtype,   backward, from.size(0) * from.size(1), axis(-3),
                                        axis(-2), axis(-1), source.const_data_ptr(),     target.mutable_data_ptr()};
    from.is_cuda() ? Launcher(from).launch_on_gpu(task) : launch_on_cpu(task);
    return target.is_same(result) ? result : result.copy_(target);
  }
};

template <auto kMethod, class... Scales>
Tensor forward(const Tensor& self, c10::SymIntArrayRef output_size, Scales... scales) {
  return (Resize{false, self, self.sym_sizes(), output_size, {scales...}}.*kMethod)();
}

template <auto kMethod, class... Scales>
Tensor backward(const Tensor& grad_output, c10::SymIntArrayRef output_size, c10::SymIntArrayRef input_size,
                Scales... scales) {
  return (Resize{true, grad_output, input_size, output_size, {scales...}}.*kMethod)();
}

template <class... Scales>
bool register_rank(const char* scales) {
  constexpr size_t kRank = sizeof...(Scales);
  const std::string name = c10::str("_npu_aten::_upsample_nearest_exact", kRank, "d");
  Operator(c10::str(name, "(Tensor self, SymInt[", kRank, "] output_size, ", scales, ") -> Tensor"))
      .shapes<forward<&Resize::output, Scales...>>()
      .template plain<forward<&Resize::plain, Scales...>>()
      .template cpu<forward<&Resize::tuned, Scales...>>()
      .template cuda<on_gpu<forward<&Resize::tuned, Scales...>>>()
      .done();
  return Operator(c10::str(name, "_backward(Tensor grad_output, SymInt[", kRank, "] output_size, SymInt[", kRank + 2,
                           "] input_size, ", scales, ") -> Tensor"))
      .shapes<backward<&Resize::output, Scales...>>()
      .template plain<backward<&Resize::plain, Scales...>>()
      .template cpu<backward<&Resize::tuned, Scales...>>()
      .template cuda<on_gpu<backward<&Resize::tuned, Scales...>>>()
      .done();
}

const bool registered =
    register_rank<Scale>("float? scales=None") &&
    register_rank<Scale, Scale>("float? scales_h=None, float? scales_w=None") &&
    register_rank<Scale, Scale, Scale>("float? scales_d=None, float? scales_h=None, float? scales_w=None");

}  // namespace
}  // namespace torch_npu::ops::this_file
