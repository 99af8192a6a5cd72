// From floats to integers, with given scales or with measured ones, and back. kernels/quantize.h has the formulas.
#include "ops/choice.h"
#include "ops/launcher.h"
#include "ops/operator.h"
#include "ops/quant/quantizer.h"

namespace torch_npu::ops::this_file {
namespace {

using OptionalInt = std::optional<int64_t>;

namespace fixed {

constexpr const char* kOp = "npu_quantize";

// Without div_mode the chip knows two axes, and takes any other value for the last.
int64_t channel_axis(const Tensor& self, int64_t axis, bool div_mode) {
  const int64_t rank = std::max<int64_t>(self.dim(), 1);
  const int64_t chosen = div_mode || axis < -1 ? axis : -1;
  TORCH_CHECK(chosen >= -rank && chosen < rank, kOp, ": expected axis to be from ", -rank, " to ", rank - 1,
              ", but got ", axis);
  return chosen < 0 ? chosen + rank : chosen;
}

void check_parameter(const char* name, const Tensor& values, const Tensor& self, int64_t axis) {
  check_real(kOp, name, values);
  const c10::SymInt channels = self.dim() > 0 ? self.sym_size(axis) : 1;
  const int64_t own_axis = values.dim() == 1 ? 0 : axis - self.dim() + values.dim();
  const bool along_axis = own_axis >= 0 && own_axis < values.dim() && values.sym_size(own_axis) == channels;
  TORCH_CHECK(values.sym_numel() == 1 || (along_axis && values.sym_numel() == channels), kOp, ": expected ", name,
              " to have one value, or ", channels, " along axis ", axis, ", but got shape ", values.sym_sizes());
}

template <Path kPath>
Tensor compute(const Tensor& self, const Tensor& scales, const OptionalTensor& zero_points, int64_t dtype, int64_t axis,
               bool div_mode) {
  check_floating(kOp, "input", self);
  check_floating(kOp, "scales", scales);
  Quantization how{div_mode ? QuantMode::kDivide : QuantMode::kMultiply, parse_dtype(kOp, "dtype", dtype), scales,
                   zero_points.value_or(Tensor())};
  TORCH_CHECK(how.dtype == at::kChar || how.dtype == at::kByte || how.dtype == at::kInt || how.dtype == kInt4, kOp,
              ": expected dtype to be qint8, quint8, qint32 or quint4x2, but got ", how.dtype);
  // There the chip writes int32 only to hold int4.
  how.dtype = !div_mode && how.dtype == at::kInt ? kInt4 : how.dtype;
  // One scale serves any axis, and the default one need not exist.
  const bool single = scales.sym_numel() == 1 && (!zero_points || zero_points->sym_numel() == 1);
  const int64_t channels = channel_axis(self, single ? -1 : axis, div_mode);
  check_parameter("scales", scales, self, channels);
  if (zero_points) {
    check_parameter("zero_points", *zero_points, self, channels);
  }
  const Quantized out = new_quantized(kOp, self, self.sym_sizes(), how);
  if (kPath != Path::kShapes) {
    const bool last = channels >= self.dim() - 1;
    for (Tensor* values : {&how.scale, &how.offset}) {
      if (values->defined() && (!last || values->dim() != 1)) {
        c10::DimVector shape(std::max<int64_t>(self.dim() - channels, 1), 1);
        shape[0] = values->numel();
        *values = values->reshape(shape);
      }
    }
    quantize(last ? kPath : Path::kPlain, self, how, out);
  }
  return out.values;
}

const bool registered = Operator(
                            "npu::npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
                            "bool div_mode=True) -> Tensor")
                            .shapes<compute<Path::kShapes>>()
                            .plain<compute<Path::kPlain>>()
                            .cpu<compute<Path::kTuned>>()
                            .cuda<on_gpu<compute<Path::kTuned>>>()
                            .done();

}  // namespace fixed

namespace dynamic {

// group_index has the end of each run of rows that shares a row of smooth_scales. With a scale for each channel,
// smooth_scales runs down the columns.
Quantized compute(const char* op, Path path, QuantMode mode, const Tensor& input, const OptionalTensor& smooth_scales,
                  const OptionalTensor& group_index, OptionalInt dst_type, std::string_view quant_mode,
                  double dst_type_max) {
  check_floating(op, "input", input);
  TORCH_CHECK(input.dim() >= 2, op, ": expected input to have at least 2 dimensions, but got shape ",
              input.sym_sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(dst_type_max == 0, op, ": dst_type_max, which is for hifloat8, is not implemented");
  Quantization how{mode, dynamic_dtype(op, "dst_type", dst_type), smooth_scales.value_or(Tensor())};
  how.extent = static_cast<Extent>(parse_choice(op, "quant_mode", quant_mode, {"pertoken", "perchannel", "pertensor"}));
  const bool by_channel = how.extent == Extent::kChannel;
  if (group_index) {
    TORCH_CHECK(!by_channel, op, ": expected no group_index with quant_mode 'perchannel', but got one");
    check_group_index(op, *group_index);
  }
  if (smooth_scales) {
    check_floating(op, "smooth_scales", *smooth_scales);
    group_index ? check_shape(op, "smooth_scales", *smooth_scales, {group_index->sym_size(0), input.sym_size(-1)})
                : check_channels(op, "smooth_scales", *smooth_scales, input.sym_size(by_channel ? -2 : -1));
    how.scale = by_channel ? how.scale.flatten().unsqueeze(1) : how.scale;
  }
  Quantized out = new_quantized(op, input, input.sym_sizes(), how);
  if (path != Path::kShapes) {
    if (group_index) {
      const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
      how.groups = row_groups(op, *group_index, /*cumulative=*/true, rows);
    }
    quantize(path, input, how, out);
  }
  return out;
}

template <Path kPath>
std::tuple<Tensor, Tensor> symmetric(const Tensor& input, const OptionalTensor& smooth_scales,
                                     const OptionalTensor& group_index, OptionalInt dst_type,
                                     std::string_view quant_mode, double dst_type_max) {
  Quantized out = compute("npu_dynamic_quant", kPath, QuantMode::kSymmetric, input, smooth_scales, group_index,
                          dst_type, quant_mode, dst_type_max);
  return {std::move(out.values), std::move(out.scale)};
}

template <Path kPath>
std::tuple<Tensor, Tensor, Tensor> asymmetric(const Tensor& input, const OptionalTensor& smooth_scales,
                                              const OptionalTensor& group_index, OptionalInt dst_type,
                                              std::string_view quant_mode, double dst_type_max) {
  Quantized out = compute("npu_dynamic_quant_asymmetric", kPath, QuantMode::kAsymmetric, input, smooth_scales,
                          group_index, dst_type, quant_mode, dst_type_max);
  return {std::move(out.values), std::move(out.scale), std::move(out.offset)};
}

const std::string kArguments =
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    "str quant_mode=\"pertoken\", float dst_type_max=0.0)";

const bool registered = Operator("npu::npu_dynamic_quant" + kArguments + " -> (Tensor, Tensor)")
                            .shapes<symmetric<Path::kShapes>>()
                            .plain<symmetric<Path::kPlain>>()
                            .cpu<symmetric<Path::kTuned>>()
                            .cuda<on_gpu<symmetric<Path::kTuned>>>()
                            .done() &&
                        Operator("npu::npu_dynamic_quant_asymmetric" + kArguments + " -> (Tensor, Tensor, Tensor)")
                            .shapes<asymmetric<Path::kShapes>>()
                            .plain<asymmetric<Path::kPlain>>()
                            .cpu<asymmetric<Path::kTuned>>()
                            .cuda<on_gpu<asymmetric<Path::kTuned>>>()
                            .done();

}  // namespace dynamic

// y = (x + offset) * scale
namespace anti {

constexpr const char* kOp = "npu_anti_quant";

Tensor output(const Tensor& x, const Tensor& scale, const OptionalTensor& offset, OptionalInt dst_dtype,
              OptionalInt src_dtype) {
  const at::ScalarType dtype = dst_dtype ? parse_dtype(kOp, "dst_dtype", *dst_dtype) : at::kHalf;
  TORCH_CHECK(at::isFloatingType(dtype), kOp, ": expected dst_dtype to be floating, but got ", dtype);
  c10::SymDimVector shape(x.sym_sizes());
  if (integer_dtype(kOp, "x", x, src_dtype) == kInt4) {
    TORCH_CHECK(x.dim() > 0, kOp, ": expected int4 to have at least 1 dimension, but got a scalar");
    check_output_size(kOp, shape);
    shape.back() *= kInt4PerWord;
  }
  const c10::SymInt n = shape.empty() ? 1 : shape.back();
  check_floating(kOp, "scale", scale);
  check_channels(kOp, "scale", scale, n);
  if (offset) {
    check_real(kOp, "offset", *offset);
    check_channels(kOp, "offset", *offset, n);
  }
  check_output_size(kOp, shape);
  return new_output(x, shape, dtype);
}

Tensor plain(const Tensor& x, const Tensor& scale, const OptionalTensor& offset, OptionalInt dst_dtype,
             OptionalInt src_dtype) {
  const Tensor y = output(x, scale, offset, dst_dtype, src_dtype);
  const at::ScalarType wide = compute_dtype(y);
  const Tensor v = (x.scalar_type() == at::kInt ? unpack_int4(x) : x).to(wide);
  return y.copy_(((offset ? v + offset->to(wide) : v) * scale.to(wide)).reshape(y.sizes()));
}

Tensor tuned(const Tensor& x, const Tensor& scale, const OptionalTensor& offset, OptionalInt dst_dtype,
             OptionalInt src_dtype) {
  Tensor y = output(x, scale, offset, dst_dtype, src_dtype);
  const auto dtype = kernel_dtype(y);
  if (!dtype || y.dim() == 0 || y.numel() == 0) {
    return plain(x, scale, offset, dst_dtype, src_dtype);
  }
  const int64_t n = y.size(-1);
  const Tensor values = x.contiguous();
  const Tensor factors = kernel_vector(scale, n);
  const Tensor terms = kernel_vector(offset.value_or(Tensor()), n);
  kernels::launch(kernels::Dequantize{{*dtype, y.numel() / n, n},
                                      x.scalar_type() == at::kInt,
                                      data_or_null<int8_t>(values),
                                      data_or_null(factors),
                                      data_or_null(terms),
                                      y.mutable_data_ptr()});
  return y;
}

const bool registered = Operator(
                            "npu::npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
                            "int? src_dtype=None) -> Tensor")
                            .shapes<output>()
                            .plain<plain>()
                            .cpu<tuned>()
                            .cuda<on_gpu<plain>>()
                            .done();

}  // namespace anti

}  // namespace
}  // namespace torch_npu::ops::this_file
