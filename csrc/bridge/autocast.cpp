// Autocast. The chip's lists are CUDA's without rms_norm, linalg_vecdot, vdot and the upsampling operators. Each policy
// is one boxed kernel, where PyTorch's macros would instantiate a template for every operator.
#include <ATen/ops/norm.h>
#include <torch/library.h>

#include <array>
#include <span>

// From ATen/autocast_mode.h, which includes every operator's header.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace torch_npu::this_file {
namespace {

using Arguments = std::span<c10::IValue>;
using Policy = void (*)(const c10::FunctionSchema&, Arguments);

constexpr c10::DeviceType kDevice = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastPrivateUse1;

// clang-format off
constexpr std::array kLowerPrecision = {
    "_convolution", "_convolution.deprecated", "_scaled_dot_product_flash_attention", "_thnn_fused_gru_cell",
    "_thnn_fused_lstm_cell", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "conv1d", "conv2d",
    "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input", "convolution",
    "einsum", "gru_cell", "linalg_multi_dot", "linear", "lstm_cell", "matmul", "mm", "mv", "prelu", "rnn_relu_cell",
    "rnn_tanh_cell", "scaled_dot_product_attention"};

constexpr std::array kFullPrecision = {
    "acos", "asin", "binary_cross_entropy_with_logits", "cdist", "cosh", "cosine_embedding_loss", "cosine_similarity",
    "dist", "erfinv", "exp", "expm1", "frobenius_norm.dim", "group_norm", "hinge_embedding_loss", "huber_loss",
    "kl_div", "l1_loss", "layer_norm", "log", "log10", "log1p", "log2", "logsumexp", "margin_ranking_loss",
    "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "native_layer_norm", "nll_loss", "nll_loss2d",
    "nuclear_norm", "nuclear_norm.dim", "pdist", "poisson_nll_loss", "pow.Scalar", "pow.Tensor_Scalar",
    "pow.Tensor_Tensor", "reciprocal", "renorm", "rsqrt", "sinh", "smooth_l1_loss", "soft_margin_loss", "softplus",
    "tan", "triplet_margin_loss"};

constexpr std::array kFullPrecisionResult = {
    "cumprod", "cumsum", "linalg_matrix_norm", "linalg_matrix_norm.str_ord", "linalg_vector_norm", "log_softmax.int",
    "prod", "prod.dim_int", "softmax.int", "sum", "sum.dim_IntList"};

constexpr std::array kWidest = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add", "tensordot"};
// clang-format on

// Beyond the chip's lists. torch.nn avoids these fast paths only under CUDA's autocast, and they refuse mixed dtypes.
constexpr std::array kFastPaths = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"};

// cached_cast applies the same test.
bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone() && tensor.is_floating_point() && tensor.dtype() != at::kDouble;
}

void cast_all(Arguments arguments, at::ScalarType dtype) {
  const auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kDevice); };
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = cast(argument.toTensor());
    } else if (argument.isTensorList()) {
      argument = c10::fmap(argument.toTensorVector(), cast);
    }
  }
}

void lower_precision(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  cast_all(arguments, at::autocast::get_autocast_dtype(kDevice));
}

void full_precision(const c10::FunctionSchema& /*schema*/, Arguments arguments) { cast_all(arguments, at::kFloat); }

// Reductions widen as they read, so they are given a dtype instead of a copy. The caller's own dtype stands.
void full_precision_result(const c10::FunctionSchema& schema, Arguments arguments) {
  const std::optional<int> dtype = schema.argumentIndexWithName("dtype");
  if (dtype && arguments[*dtype].isNone() && is_eligible(arguments[0].toTensor())) {
    arguments[*dtype] = at::kFloat;
  }
}

// As in PyTorch, optional tensors such as a bias follow the others and have no say.
void widest(const c10::FunctionSchema& schema, Arguments arguments) {
  at::ScalarType dtype = at::autocast::get_autocast_dtype(kDevice);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (schema.arguments()[i].type()->kind() == c10::TypeKind::TensorType && is_eligible(arguments[i].toTensor())) {
      dtype = c10::promoteTypes(dtype, arguments[i].toTensor().scalar_type());
    }
  }
  cast_all(arguments, dtype);
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  kPolicy(op.schema(), Arguments(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

template <Policy kPolicy>
void apply(torch::Library& library, std::span<const char* const> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
  }
}

// These overloads of norm take no dtype, so they go to the ones that do.
at::ScalarType norm_dtype(const at::Tensor& self) { return is_eligible(self) ? at::kFloat : self.scalar_type(); }

at::Tensor norm_all(const at::Tensor& self, const at::Scalar& p) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  return at::norm(self, p, norm_dtype(self));
}

at::Tensor norm_along(const at::Tensor& self, const std::optional<at::Scalar>& p, at::IntArrayRef dim, bool keepdim) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  return at::norm(self, p, dim, keepdim, norm_dtype(self));
}

void refuse_binary_cross_entropy(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast, because their gradient overflows float16. "
              "Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, or disable autocast here");
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  apply<lower_precision>(m, kLowerPrecision);
  apply<lower_precision>(m, kFastPaths);
  apply<full_precision>(m, kFullPrecision);
  apply<full_precision_result>(m, kFullPrecisionResult);
  apply<widest>(m, kWidest);
  m.impl("norm.Scalar", TORCH_FN(norm_all));
  m.impl("norm.ScalarOpt_dim", TORCH_FN(norm_along));
  m.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<&refuse_binary_cross_entropy>());
}

}  // namespace
}  // namespace torch_npu::this_file
