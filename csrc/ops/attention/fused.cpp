#include "ops/attention/fused.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/repeat_interleave.h>

#include <array>
#include <atomic>
#include <mutex>

#include "ops/attention/core_parts.h"
#include "ops/indices.h"

namespace torch_npu::ops::attention::fused {
namespace {

constexpr int64_t kVector = 8;           // elements that a kernel loads at once
constexpr int64_t kLargestGrid = 65535;  // the batch and the heads are the last two dimensions of a CUDA grid
constexpr int64_t kLargestFlashHead = 256;
constexpr int64_t kLargestSmallHead = 192;  // above it, flash's gradient lacks shared memory on consumer GPUs
constexpr int64_t kLargestCudnnHead = 128;  // above it, cuDNN's gradient depends on the release
constexpr int64_t kFlashPage = 256;
constexpr int64_t kEfficientRows = 32;  // its logsumexp is padded to a multiple of this
constexpr bool kHasBlockTable =
    std::string_view(at::_ops::_flash_attention_forward::schema_str).find("block_table") != std::string_view::npos;

int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

OptionalTensor optional(const Tensor& tensor) { return tensor.defined() ? OptionalTensor(tensor) : std::nullopt; }

bool is_aligned(const Tensor& tensor) {
  return tensor.stride(-1) == 1 && tensor.size(-1) % kVector == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 &&
         std::ranges::all_of(tensor.strides().slice(0, tensor.dim() - 1), [](int64_t s) { return s % kVector == 0; });
}

// With rows of `size` elements, of which any new ones are zero.
Tensor aligned(const Tensor& tensor, int64_t size) {
  if (tensor.size(3) == size && is_aligned(tensor)) {
    return tensor;
  }
  Tensor copy = at::empty({tensor.size(0), tensor.size(1), tensor.size(2), size}, tensor.options());
  if (tensor.size(3) < size) {
    copy.zero_();
  }
  copy.narrow(3, 0, tensor.size(3)).copy_(tensor);
  return copy;
}

// The kernels' order, [B, positions, heads, size], and back to that of `like`'s head size.
Tensor as_tokens(const Tensor& heads, int64_t size) { return aligned(heads.transpose(1, 2), size); }
Tensor as_heads(const Tensor& tokens, const Tensor& like) { return tokens.transpose(1, 2).narrow(3, 0, like.size(3)); }

bool is_packed(const Call& call) { return call.queries.starts.defined(); }

// The kernels draw from the default generator. While this lives, that is at the start of the call's seed.
class SeedScope {
 public:
  explicit SeedScope(const Call& call) {
    static std::mutex mutex;
    if (call.dropout > 0) {
      lock_ = std::unique_lock(mutex);
      generator_ = at::globalContext().defaultGenerator(call.query.device());
      const std::scoped_lock lock(generator_.mutex());
      seed_ = generator_.current_seed();
      offset_ = generator_.get_offset();
      generator_.set_current_seed(call.seed);
    }
  }
  SeedScope(const SeedScope&) = delete;
  SeedScope& operator=(const SeedScope&) = delete;

  ~SeedScope() {
    if (generator_.defined()) {
      const std::scoped_lock lock(generator_.mutex());
      generator_.set_current_seed(seed_);
      generator_.set_offset(offset_);
    }
  }

 private:
  std::unique_lock<std::mutex> lock_;
  at::Generator generator_;
  uint64_t seed_ = 0;
  uint64_t offset_ = 0;
};

namespace flash {

// Keys and values have one size here.
int64_t head_size(const Call& call) {
  const int64_t size = round_up(std::max(call.query.size(3), call.value.size(3)), kVector);
  return size > kLargestSmallHead ? kLargestFlashHead : size;
}

Tensor operand(const Call& call, const Tensor& heads) {
  const Tensor tokens = as_tokens(heads, head_size(call));
  return is_packed(call) ? tokens[0] : tokens;
}

Tensor result(const Call& call, const Tensor& tokens, const Tensor& like) {
  return as_heads(is_packed(call) ? tokens.unsqueeze(0) : tokens, like);
}

int64_t longest(const Packing& packing, const Tensor& heads) {
  return packing.starts.defined() ? packing.longest : heads.size(2);
}

bool is_causal(const Window& window) { return window.left == Window::kAll && window.right == 0; }

Results forward(const Call& call) {
  const auto attend = [&](const Tensor& key, const Tensor& value, const auto&... paging) {
    return at::_flash_attention_forward(operand(call, call.query), key, value, optional(call.queries.starts),
                                        optional(call.keys.starts), longest(call.queries, call.query),
                                        longest(call.keys, call.key), call.dropout, is_causal(call.window),
                                        /*return_debug_mask=*/false, std::optional(call.scale),
                                        std::optional(call.window.left), std::optional(call.window.right), paging...);
  };
  const auto attend_pages = [&]([[maybe_unused]] const auto& pages) {
    if constexpr (kHasBlockTable) {
      const Tensor lengths = call.keys.starts.diff();
      return std::get<0>(attend(as_tokens(call.key, head_size(call)), as_tokens(call.value, head_size(call)), lengths,
                                /*alibi_slopes=*/std::nullopt, pages));
    }
    return Tensor();
  };
  if (call.pages.defined()) {
    return {result(call, attend_pages(call.pages), call.value), {}};
  }
  const auto results = attend(operand(call, call.key), operand(call, call.value));
  return {result(call, std::get<0>(results), call.value), std::get<1>(results).view(call.query.sizes().slice(0, 3))};
}

Gradients backward(const Call& call, const Results& saved, const Tensor& grad) {
  // Philox's seed and offset.
  const Tensor state = call.dropout > 0 ? index_tensor({call.seed, 0}, grad) : grad.new_empty({2}, at::kLong);
  const auto [dquery, dkey, dvalue] = at::_flash_attention_backward(
      operand(call, grad), operand(call, call.query), operand(call, call.key), operand(call, call.value),
      operand(call, saved.out), (is_packed(call) ? saved.logsumexp[0] : saved.logsumexp).contiguous(),
      call.queries.starts, call.keys.starts, longest(call.queries, call.query), longest(call.keys, call.key),
      call.dropout, is_causal(call.window), state.view(at::kUInt64), /*unused=*/state.view(at::kUInt64)[1], call.scale,
      call.window.left, call.window.right);
  return {result(call, dquery, call.query), result(call, dkey, call.key), result(call, dvalue, call.value)};
}

}  // namespace flash

namespace efficient {

int64_t mask_type(const Window& window) { return window.right == Window::kAll ? 0 : window.from_top_left ? 1 : 2; }

Tensor operand(const Tensor& heads) { return as_tokens(heads, round_up(heads.size(3), kVector)); }

// It wants a key head for each query head. One alone is repeated without a copy.
Tensor cache_operand(const Tensor& heads, int64_t repeats) {
  return operand(repeats == 1 ? heads : heads.unsqueeze(2).expand({-1, -1, repeats, -1, -1}).flatten(1, 2));
}

// As large as the scores, without copies for the dimensions that it broadcasts.
Tensor bias_operand(const Call& call) {
  if (!call.bias.defined()) {
    return {};
  }
  const int64_t keys = call.key.size(2);
  Tensor bias = with_four_dimensions(call.bias).expand({-1, -1, -1, keys});
  for (int64_t dim = 0; dim < 3; ++dim) {
    bias = bias.stride(dim) == 0 ? bias.narrow(dim, 0, 1) : bias;
  }
  return aligned(bias, round_up(keys, kVector))
      .narrow(3, 0, keys)
      .expand({call.query.size(0), call.query.size(1), call.query.size(2), keys});
}

// [sequences, heads, padded positions] as [B, positions, heads, 1].
Tensor unpadded(const Tensor& logsumexp, const Tensor& starts, int64_t positions) {
  const Tensor tokens = logsumexp.transpose(1, 2).unsqueeze(3);
  if (!starts.defined()) {
    return tokens.narrow(1, 0, positions);
  }
  const Tensor sequence = at::repeat_interleave(starts.diff().to(at::kLong), std::optional(positions));
  return tokens.index({sequence, at::arange(positions, sequence.options()) - starts.take(sequence)}).unsqueeze(0);
}

Results forward(const Call& call) {
  // In decoding, the query heads of a group become the rows of one head, and so read their keys once.
  const int64_t group = call.query.size(1) / call.key.size(1);
  const int64_t longest = is_packed(call) ? call.queries.longest : call.query.size(2);
  const int64_t rows = longest == 1 && mask_type(call.window) == 0 && call.dropout == 0 ? group : 1;
  const auto unfold = [&](const Tensor& tokens) {
    return tokens.unflatten(1, {-1, rows}).transpose(2, 3).flatten(2, 3);
  };
  Tensor query = call.query;
  Tensor bias = bias_operand(call);
  Tensor starts = call.queries.starts;
  if (rows > 1) {
    query = query.unflatten(1, {-1, rows}).transpose(2, 3).flatten(2, 3);
    bias = bias.defined() ? bias.squeeze(2).unflatten(1, {-1, rows}) : bias;
    starts = starts.defined() ? starts * rows : starts;
  }
  const auto bound = [&](int64_t size) { return is_packed(call) ? std::optional(size) : std::nullopt; };
  const auto results = at::_efficient_attention_forward(
      operand(query), cache_operand(call.key, group / rows), cache_operand(call.value, group / rows), optional(bias),
      optional(starts), optional(call.keys.starts), bound(longest * rows), bound(call.keys.longest), call.dropout,
      mask_type(call.window), /*compute_log_sumexp=*/true, call.scale);
  const Tensor logsumexp = unfold(unpadded(std::get<1>(results), starts, query.size(2)));
  return {as_heads(unfold(std::get<0>(results)), call.value), logsumexp.squeeze(3).transpose(1, 2).contiguous()};
}

Gradients backward(const Call& call, const Results& saved, const Tensor& grad) {
  const int64_t group = call.query.size(1) / call.key.size(1);
  const int64_t queries = call.query.size(2);
  const Tensor logsumexp =
      at::full({grad.size(0), grad.size(1), round_up(queries, kEfficientRows)}, INFINITY, saved.logsumexp.options());
  logsumexp.narrow(2, 0, queries).copy_(saved.logsumexp);
  const auto [dquery, dkey, dvalue, dbias] = at::_efficient_attention_backward(
      operand(grad), operand(call.query), cache_operand(call.key, group), cache_operand(call.value, group),
      optional(bias_operand(call)), operand(saved.out).contiguous(), std::nullopt, std::nullopt, queries,
      call.key.size(2), logsumexp, call.dropout, at::full({}, call.seed, at::kLong), at::full({}, 0, at::kLong),
      mask_type(call.window), /*bias_requires_grad=*/false, call.scale);
  const auto of_cache = [&](const Tensor& tokens, const Tensor& like) {
    return as_heads(group == 1 ? tokens : tokens.unflatten(2, {-1, group}).sum(3), like);
  };
  return {as_heads(dquery, call.query), of_cache(dkey, call.key), of_cache(dvalue, call.value)};
}

}  // namespace efficient

namespace cudnn {

Results forward(const Call& call) {
  const auto results = at::_scaled_dot_product_cudnn_attention(
      call.query, call.key, call.value, std::nullopt, /*compute_log_sumexp=*/true, /*dropout_p=*/0,
      flash::is_causal(call.window), /*return_debug_mask=*/false, call.scale);
  return {std::get<0>(results), std::get<1>(results).view(call.query.sizes().slice(0, 3))};
}

Gradients backward(const Call& call, const Results& saved, const Tensor& grad) {
  const Tensor unused = grad.new_empty({}, at::kLong);
  return at::_scaled_dot_product_cudnn_attention_backward(
      aligned(grad, grad.size(3)), call.query, call.key, call.value, aligned(saved.out, grad.size(3)),
      saved.logsumexp.contiguous().unsqueeze(3), unused, unused, Tensor(), Tensor(), Tensor(), call.query.size(2),
      call.key.size(2), /*dropout_p=*/0, flash::is_causal(call.window), call.scale);
}

}  // namespace cudnn

// They need Ampere or later, and a build of PyTorch that includes them. ATen has no way to ask but to try.
bool has_kernels(const Tensor& like) {
  enum Answer : int8_t { kUnknown, kYes, kNo };
  static std::array<std::atomic<Answer>, std::numeric_limits<c10::DeviceIndex>::max() + 1> answers;
  std::atomic<Answer>& answer = answers.at(like.get_device());
  if (answer == kUnknown) {
    const Tensor x = like.new_zeros({1, 1, 1, kVector}, at::kBFloat16);
    try {
      for (const Kernel kernel : {Kernel::kFlash, Kernel::kEfficient}) {
        forward({kernel, x, x, x, 1});
      }
      answer = kYes;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      answer = kNo;
      TORCH_WARN("Attention on ", like.device(), " takes its slow definition: ", error.what_without_backtrace());
    }
  }
  return answer == kYes;
}

}  // namespace

// The kernels hide keys before they scale the scores.
bool takes(const Tensor& query, const Tensor& value, double scale) {
  return kernel_dtype(query) && query.numel() > 0 && value.numel() > 0 && query.size(0) <= kLargestGrid &&
         query.size(1) <= kLargestGrid && scale >= 0x1p-64 && scale <= 0x1p64 && has_kernels(query);
}

bool flash_takes(at::ScalarType dtype, int64_t key_size, int64_t value_size, bool dropout) {
  return at::isReducedFloatingType(dtype) &&
         std::max(key_size, value_size) <= (dropout ? kLargestSmallHead : kLargestFlashHead);
}

bool reads_pages(const Tensor& cache) {
  return kHasBlockTable && cache.size(2) % kFlashPage == 0 && is_aligned(cache) &&
         (cache.size(3) <= kLargestSmallHead || cache.size(3) == kLargestFlashHead);
}

// cuDNN compiles a kernel for each shape, which decoding would change at every step. Without the math backend to fall
// back on, asking could raise.
bool prefers_cudnn(const Call& call) {
  const at::Context& context = at::globalContext();
  const int64_t size = call.query.size(3);
  return context.userEnabledCuDNNSDP() && context.userEnabledMathSDP() && call.dropout == 0 && !is_packed(call) &&
         call.window.left == Window::kAll && call.window.right <= 0 && call.query.size(2) > 1 &&
         (call.window.right == Window::kAll || call.query.size(2) == call.key.size(2)) && size <= kLargestCudnnHead &&
         size == call.value.size(3) && is_aligned(call.query) && is_aligned(call.key) && is_aligned(call.value) &&
         at::_fused_sdp_choice(call.query, call.key, call.value, std::nullopt, 0, flash::is_causal(call.window),
                               call.scale,
                               /*enable_gqa=*/true) == static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

Results forward(const Call& call) {
  const SeedScope seeded(call);
  return call.kernel == Kernel::kFlash       ? flash::forward(call)
         : call.kernel == Kernel::kEfficient ? efficient::forward(call)
                                             : cudnn::forward(call);
}

Gradients backward(const Call& call, const Results& saved, const Tensor& grad) {
  return call.kernel == Kernel::kFlash       ? flash::backward(call, saved, grad)
         : call.kernel == Kernel::kEfficient ? efficient::backward(call, saved, grad)
                                             : cudnn::backward(call, saved, grad);
}

}  // namespace torch_npu::ops::attention::fused
