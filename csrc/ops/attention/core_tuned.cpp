// Hands the attention core's problems to the CPU kernels.
#include <algorithm>

#include "ops/attention/core_parts.h"

namespace torch_npu::ops::attention {
namespace {

// Missing leading dimensions, and those of size 1, are broadcast.
template <class Void>
kernels::Heads<Void> heads(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const auto stride = [&](int64_t dim) {
    return -dim <= tensor.dim() && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
  };
  if constexpr (std::is_const_v<Void>) {
    return {tensor.const_data_ptr(), stride(-4), stride(-3), stride(-2)};
  } else {
    return {tensor.mutable_data_ptr(), stride(-4), stride(-3), stride(-2)};
  }
}

bool has_rows(const Tensor& tensor) {
  return !tensor.defined() || tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) == 1;
}

// Whether the kernels have this problem's dtype, and it has any arithmetic to do.
bool suits_kernels(const Problem& problem) {
  return kernel_dtype(problem.query) && problem.query.numel() > 0 && problem.key.data.numel() > 0 &&
         problem.value.data.numel() > 0;
}

// The problem as the kernels read it, with the copies that this took.
class KernelInputs {
 public:
  KernelInputs(const Problem& problem, Tensor table) : table_(std::move(table)), sequences_(problem.sequences) {
    int64_t columns = 1;
    for (Sequence& each : sequences_) {
      each.lowest_diagonal = std::clamp(each.lowest_diagonal, -Sequence::kUnbounded, Sequence::kUnbounded);
      each.highest_diagonal = std::clamp(each.highest_diagonal, -Sequence::kUnbounded, Sequence::kUnbounded);
      if (each.queries == 0 || each.keys == 0) {
        each.mask_row = each.mask_column = 0;  // unchecked, since nothing is read
      }
      columns = std::max(columns, each.keys + std::max(each.mask_column, problem.bias_by_diagonal ? each.queries : 0));
    }
    const at::ScalarType dtype = problem.query.scalar_type();
    const Tensor& bias = problem.bias;
    const std::optional<kernels::Dtype> bias_dtype = bias.defined() ? kernel_dtype(bias) : std::nullopt;
    const int64_t kv_heads = problem.key.data.size(1);
    in = {.dtype = kernel_dtype(problem.query).value_or(kernels::Dtype::kFloat),
          .batch = std::ssize(sequences_),
          .sequences = sequences_.data(),
          .kv_heads = kv_heads,
          .group = problem.query.size(1) / kv_heads,
          .query = read(problem.query, dtype),
          .key = read(problem.key),
          .key_tail = problem.key_tail.defined() ? read(Cache{problem.key_tail}) : kernels::Cache{},
          .value = read(problem.value),
          .pages = table_.defined()
                       ? kernels::Pages{table_.const_data_ptr<int32_t>(), table_.size(1), problem.key.data.size(2)}
                       : kernels::Pages{},
          .bias = read(spread(bias, columns), bias_dtype ? bias.scalar_type() : at::kFloat),
          .bias_dtype = bias_dtype.value_or(kernels::Dtype::kFloat),
          .bias_by_diagonal = problem.bias_by_diagonal,
          .bias_scale = static_cast<float>(problem.bias_scale),
          .hidden = read(spread(problem.hidden, columns),
                         problem.hidden.defined() ? problem.hidden.scalar_type() : at::kBool),
          .sinks = static_cast<const float*>(read(problem.sinks, at::kFloat).data),
          .scale = static_cast<float>(problem.scale),
          .dropout = {static_cast<float>(problem.dropout.keep), problem.dropout.seed, nullptr}};
    if (problem.dropout.bits.defined()) {
      in.dropout.bits = copies_.emplace_back(problem.dropout.bits.contiguous()).const_data_ptr<uint8_t>();
    }
  }

  // Converts the tensor if it must, without spelling out the leading dimensions that it broadcasts.
  kernels::Heads<const void> read(const Tensor& tensor, at::ScalarType dtype) {
    if (!tensor.defined() || (has_rows(tensor) && tensor.scalar_type() == dtype)) {
      return heads<const void>(tensor);
    }
    Tensor distinct = tensor;
    for (int64_t dim = 0; dim < tensor.dim() - 1; ++dim) {
      distinct = tensor.stride(dim) == 0 ? distinct.slice(dim, 0, 1) : distinct;
    }
    return heads<const void>(copies_.emplace_back(distinct.to(dtype).contiguous()));
  }

  kernels::AttentionInputs in{};

 private:
  // Gives columns to a bias or mask that has one for all keys.
  static Tensor spread(const Tensor& tensor, int64_t columns) {
    if (!tensor.defined() || (tensor.dim() > 0 && tensor.size(-1) != 1)) {
      return tensor;
    }
    return with_four_dimensions(tensor).expand({-1, -1, -1, columns});
  }

  kernels::Cache read(const Cache& cache) {
    const auto factors = [&](const Tensor& given) {
      if (!given.defined()) {
        return kernels::Factors{};
      }
      const Tensor all = with_four_dimensions(given);
      const bool per_element = all.size(3) > 1 && all.stride(3) != 0;
      return kernels::Factors{read(per_element ? all : all.slice(3, 0, 1), at::kFloat), per_element};
    };
    return {read(cache.data, cache.data.scalar_type()), cache.data.size(3), factors(cache.scale),
            factors(cache.offset)};
  }

  Tensor table_;
  std::vector<Sequence> sequences_;
  std::vector<Tensor> copies_;
};

}  // namespace

void forward_tuned(const Problem& problem, const Outputs& outputs) {
  if (problem.query.is_cuda()) {
    return forward_cuda(problem, outputs);
  }
  Tensor table = check_forward(problem, outputs);
  if (!suits_kernels(problem) || !has_rows(outputs.out)) {
    return forward_plain(problem, outputs);
  }
  const KernelInputs inputs(problem, std::move(table));
  kernels::launch(kernels::Attention{inputs.in, heads<void>(outputs.out),
                                     kernel_dtype(outputs.out).value_or(kernels::Dtype::kFloat),
                                     heads<void>(outputs.max), heads<void>(outputs.sum)});
}

void backward_tuned(const Problem& problem, const Outputs& saved, const Tensor& grad, const Gradients& gradients) {
  if (problem.query.is_cuda()) {
    return backward_cuda(problem, saved, grad, gradients);
  }
  check_backward(problem, saved, grad, gradients);
  const Tensor& dbias = gradients.bias;
  const bool writable = has_rows(gradients.query) && has_rows(gradients.key) && has_rows(gradients.value) &&
                        has_rows(dbias) && (!dbias.defined() || dbias.size(3) > 1);
  if (!suits_kernels(problem) || !writable) {
    return backward_plain(problem, saved, grad, gradients);
  }
  KernelInputs inputs(problem, {});
  const at::ScalarType dtype = problem.query.scalar_type();
  kernels::launch(kernels::AttentionBackward{inputs.in, inputs.read(saved.out, dtype), heads<const void>(saved.max),
                                             heads<const void>(saved.sum), inputs.read(grad, dtype),
                                             heads<void>(gradients.query), heads<void>(gradients.key),
                                             heads<void>(gradients.value), heads<void>(dbias)});
  add_sink_gradient(problem, saved, grad, gradients.sinks);
}

void dropout_bits_tuned(const Dropout& dropout, const Tensor& bits) {
  TORCH_INTERNAL_ASSERT(bits.is_cpu() && bits.is_contiguous());
  kernels::launch(kernels::DropoutBits{
      {static_cast<float>(dropout.keep), dropout.seed, nullptr}, bits.mutable_data_ptr<uint8_t>(), bits.numel()});
}

}  // namespace torch_npu::ops::attention
