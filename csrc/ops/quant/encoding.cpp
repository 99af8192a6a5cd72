// With the two operators that only encode: npu_convert_weight_to_int4pack and npu_trans_quant_param.
#include "ops/quant/encoding.h"

#include <ATen/ExpandUtils.h>

#include "ops/operator.h"

namespace torch_npu::ops {
namespace {

constexpr int64_t kScaleBits = 0xffffe000;
constexpr int64_t kOffsetShift = 37;
constexpr int64_t kSignedOutput = 0x4000'0000'0000;  // bit 46

// torch_npu's ids are CANN's plus 256.
std::optional<at::ScalarType> cann_dtype(int64_t id) {
  switch (id - 256) {
    case 0:
      return at::kFloat;
    case 1:
      return at::kHalf;
    case 2:
      return at::kChar;
    case 3:
      return at::kInt;
    case 4:
      return at::kByte;
    case 27:
      return at::kBFloat16;
    case 29:
      return kInt4;
    default:
      return std::nullopt;
  }
}

Tensor float_bits(const Tensor& scale) { return scale.to(at::kFloat).view(at::kInt); }

Tensor nine_bit_offset(const Tensor& offset) { return offset.to(at::kFloat).nan_to_num().round_().clamp_(-256, 255); }

}  // namespace

at::ScalarType parse_dtype(const char* op, const char* name, int64_t id) {
  constexpr int64_t kHifloat8 = 290;
  constexpr int64_t kLastFloat4 = 297;
  TORCH_CHECK_NOT_IMPLEMENTED(id < kHifloat8 || id > kLastFloat4, op, ": 8-bit and 4-bit floats are not implemented, ",
                              "but ", name, " is ", id);
  const bool ours = id >= 0 && id < static_cast<int64_t>(at::ScalarType::Undefined);
  const auto dtype = ours ? static_cast<at::ScalarType>(id) : id >= 0 ? cann_dtype(id) : std::nullopt;
  TORCH_CHECK(dtype.has_value(), op, ": expected ", name, " to name a dtype, but got ", id);
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isFloatingType(*dtype) || at::elementSize(*dtype) > 1, op,
                              ": 8-bit and 4-bit floats are not implemented, but ", name, " is ", *dtype);
  return *dtype == kInt4 || !at::isQIntType(*dtype) ? *dtype : at::toUnderlying(*dtype);
}

at::ScalarType integer_dtype(const char* op, const char* name, const Tensor& tensor, std::optional<int64_t> declared) {
  const at::ScalarType stored = tensor.scalar_type();
  const at::ScalarType held = stored == at::kInt ? kInt4 : stored;
  const at::ScalarType named = parse_dtype(op, name, declared.value_or(static_cast<int64_t>(stored)));
  TORCH_CHECK(held == at::kChar || stored == at::kInt, op, ": expected ", name,
              " to be int8, or int32 that holds int4, but got ", stored);
  TORCH_CHECK_NOT_IMPLEMENTED(named != kInt4 || held == kInt4, op, ": int4 is implemented only packed in int32, but ",
                              name, " is ", stored);
  TORCH_CHECK(named == stored || named == held, op, ": expected ", name, " to be ", named, " as declared, but got ",
              stored);
  return held;
}

Tensor new_quantized(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  if (dtype != kInt4) {
    return new_output(like, sizes, dtype);
  }
  TORCH_CHECK(!sizes.empty() && sizes.back() % kInt4PerWord == 0, op,
              ": expected a last dimension that is a multiple of 8 for int4, but got shape ", sizes);
  c10::SymDimVector packed(sizes);
  packed.back() /= kInt4PerWord;
  return new_output(like, packed, at::kInt);
}

Tensor round_to(const Tensor& values, at::ScalarType dtype) {
  if (dtype == kInt4) {
    return pack_int4(values.nan_to_num().round_().clamp_(-8, 7).to(at::kChar));
  }
  // No float32 is the largest int32.
  const Tensor rounded = (dtype == at::kInt ? values.to(at::kDouble) : values).nan_to_num().round_();
  const double count = dtype == at::kInt ? 0x1p32 : 0x1p8;
  const double low = dtype == at::kByte ? 0 : -count / 2;
  return rounded.clamp_(low, low + count - 1).to(dtype);
}

// Both work on the int16 that is a pair of int8, so that every step runs over neighbouring elements.
Tensor pack_int4(const Tensor& values) {
  Tensor packed = new_quantized("pack_int4", values, values.sym_sizes(), kInt4);
  const Tensor pairs = at::empty({values.numel() / 2}, values.options().dtype(at::kShort));
  pairs.view(at::kChar).view(values.sizes()).copy_(values);
  const Tensor high = pairs.bitwise_right_shift(4).bitwise_and_(0xf0);
  packed.view(-1).view(at::kChar).copy_(pairs.bitwise_and_(0x0f).bitwise_or_(high));
  return packed;
}

Tensor unpack_int4(const Tensor& packed) {
  const Tensor bytes = packed.contiguous().view({packed.numel(), 1}).view(at::kChar).to(at::kShort);
  const Tensor low = bytes.bitwise_left_shift(12).bitwise_right_shift_(12).bitwise_and_(0xff);
  c10::DimVector sizes(packed.sizes());
  sizes.back() *= kInt4PerWord;
  return bytes.bitwise_right_shift_(4).bitwise_left_shift_(8).bitwise_or_(low).view(at::kChar).view(sizes);
}

c10::SymInt weight_columns(const char* op, const char* name, const Tensor& weight, const c10::SymInt& k) {
  TORCH_CHECK(weight.dim() >= 2, op, ": expected ", name, " to have at least 2 dimensions, but got shape ",
              weight.sym_sizes());
  const bool int4 = weight.scalar_type() == at::kInt;
  const bool whole_rows = weight.sym_size(-2) == k;
  TORCH_CHECK(whole_rows || (int4 && weight.sym_size(-2) * kInt4PerWord == k), op, ": expected ", name,
              " to have k = ", k, int4 ? " rows, or an eighth as many" : " rows", ", but got shape ",
              weight.sym_sizes());
  return int4 && whole_rows ? weight.sym_size(-1) * kInt4PerWord : weight.sym_size(-1);
}

Tensor unpack_weight(const Tensor& weight, int64_t k) {
  if (weight.scalar_type() != at::kInt) {
    return weight;
  }
  return weight.size(-2) == k ? unpack_int4(weight) : unpack_int4(weight.mT()).mT();
}

Tensor unpack_scale(const Tensor& scale) {
  return scale.is_floating_point() ? scale : scale.to(at::kInt).view(at::kFloat);
}

Tensor matrix_unit_scale(const Tensor& scale) {
  return scale.is_floating_point() ? float_bits(scale).bitwise_and(static_cast<int32_t>(kScaleBits)).view(at::kFloat)
                                   : unpack_scale(scale);
}

Tensor matrix_unit_offset(const Tensor& scale, const OptionalTensor& offset) {
  if (offset) {
    return nine_bit_offset(*offset);
  }
  // The sign is extended by moving bit 45 to the top and back.
  return scale.is_floating_point() ? Tensor()
                                   : scale.to(at::kLong).bitwise_left_shift(18).bitwise_right_shift_(55).to(at::kFloat);
}

void check_real(const char* op, const char* name, const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(kernel_dtype(tensor) || dtype == at::kDouble || at::isIntegralType(dtype, /*includeBool=*/false), op,
              ": expected ", name, " to be floating or integer, but got ", dtype);
}

void check_scale(const char* op, const char* name, const Tensor& scale) {
  const at::ScalarType dtype = scale.scalar_type();
  TORCH_CHECK(kernel_dtype(scale) || dtype == at::kDouble || dtype == at::kLong || dtype == at::kUInt64, op,
              ": expected ", name, " to be floating, or int64 from npu_trans_quant_param, but got ", dtype);
}

void check_channels(const char* op, const char* name, const Tensor& tensor, const c10::SymInt& n) {
  const bool one_row = tensor.dim() <= 1 || (tensor.dim() == 2 && tensor.sym_size(0) == 1);
  TORCH_CHECK(one_row && (tensor.sym_numel() == n || tensor.sym_numel() == 1), op, ": expected ", name,
              " to have shape [1] or [", n, "], but got ", tensor.sym_sizes());
}

Tensor kernel_vector(const Tensor& tensor, int64_t count, at::ScalarType dtype) {
  if (!tensor.defined()) {
    return tensor;
  }
  const Tensor converted = tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
  return (tensor.numel() == count ? converted : converted.reshape(1).expand(count)).contiguous();
}

namespace {
namespace int4pack {

constexpr const char* kOp = "npu_convert_weight_to_int4pack";

// Upstream reserves inner_k_tiles, and does not use it.
Tensor output(const Tensor& weight, int64_t /*inner_k_tiles*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(weight.scalar_type() != at::kFloat, kOp,
                              ": packing float32 as float4 is not implemented");
  TORCH_CHECK(weight.scalar_type() == at::kInt, kOp, ": expected weight to be int32, but got ", weight.scalar_type());
  TORCH_CHECK(weight.dim() == 2 || weight.dim() == 3, kOp,
              ": expected weight to have 2 or 3 dimensions, but got shape ", weight.sym_sizes());
  check_output_size(kOp, weight.sym_sizes());
  return new_quantized(kOp, weight, weight.sym_sizes(), kInt4);
}

Tensor plain(const Tensor& weight, int64_t inner_k_tiles) {
  return output(weight, inner_k_tiles).copy_(pack_int4(weight));
}

const bool registered = Operator("npu::npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor")
                            .shapes<output>()
                            .plain<plain>()
                            .done();

}  // namespace int4pack

namespace quant_param {

constexpr const char* kOp = "npu_trans_quant_param";

Tensor output(const Tensor& scale, const OptionalTensor& offset, std::optional<int64_t> round_mode) {
  const int64_t mode = round_mode.value_or(0);
  TORCH_CHECK(mode == 0 || mode == 1, kOp, ": round_mode must be 0 or 1, but got ", mode);
  check_floating(kOp, "scale", scale);
  TORCH_CHECK(scale.dim() == 1 || scale.dim() == 2, kOp, ": expected scale to have 1 or 2 dimensions, but got shape ",
              scale.sym_sizes());
  if (!offset) {
    return new_output(scale, scale.sym_sizes(), at::kLong);
  }
  check_floating(kOp, "offset", *offset);
  const bool widens = scale.dim() == 1 && offset->dim() == 1 && scale.sym_size(0) == 1;
  TORCH_CHECK(widens || at::is_expandable_to(offset->sym_sizes(), scale.sym_sizes()), kOp,
              ": expected offset to have one element or the shape of scale, ", scale.sym_sizes(), ", but got ",
              offset->sym_sizes());
  return new_output(scale, (widens ? *offset : scale).sym_sizes(), at::kLong);
}

Tensor plain(const Tensor& scale, const OptionalTensor& offset, std::optional<int64_t> round_mode) {
  Tensor out = output(scale, offset, round_mode);
  Tensor bits = float_bits(scale).to(at::kLong);
  if (round_mode == 1) {
    // To nearest even. That would carry a NaN into infinity or zero.
    bits = bits.where(scale.isnan(), bits + 0xfff + bits.bitwise_right_shift(13).bitwise_and_(1));
  }
  out.copy_(bits.bitwise_and_(kScaleBits).bitwise_or_(kSignedOutput));
  if (offset) {
    out.bitwise_or_(nine_bit_offset(*offset).to(at::kLong).bitwise_and_(0x1ff).bitwise_left_shift_(kOffsetShift));
  }
  return out;
}

const bool registered =
    Operator("npu::npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
        .shapes<output>()
        .plain<plain>()
        .done();

}  // namespace quant_param
}  // namespace
}  // namespace torch_npu::ops
