// Cross-entropy of logits [rows, classes] and class numbers, with weights w and label smoothing s:
//   log_prob = log_softmax(input),  loss = -(1 - s) * w[target] * log_prob[target] - s / classes * w . log_prob
// Ignored rows count as zero, and "mean" divides by the sum of w[target] over the others. A reduced loss has shape [1].
// The backward pass starts from log_prob as it was rounded, as on the chip, so the logits need not be kept.
#include "kernels/cross_entropy.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "ops/choice.h"
#include "ops/common.h"
#include "ops/indices.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

enum class Reduction : uint8_t { kNone, kMean, kSum };

// What the two passes share. Its construction reads no values.
struct Problem {
  Problem(const char* op, const char* name, const Tensor& scores, const Tensor& target, const OptionalTensor& weight,
          std::string_view reduction, int64_t ignore_index, double smoothing, double zloss_scale)
      : op(op),
        scores(scores),
        target(target),
        weight(weight.value_or(Tensor())),
        reduction(static_cast<Reduction>(parse_choice(op, "reduction", reduction, {"none", "mean", "sum"}))),
        ignore_index(ignore_index),
        smoothing(smoothing) {
    check_floating(op, name, scores);
    TORCH_CHECK(scores.dim() == 2 && scores.sym_size(1) > 0, op, ": expected ", name,
                " to be [rows, classes] with at least one class, but got shape ", scores.sym_sizes());
    check_indices(op, "target", target);
    check_shape(op, "target", target, {scores.sym_size(0)});
    if (this->weight.defined()) {
      check_floating(op, "weight", this->weight);
      check_shape(op, "weight", this->weight, {scores.sym_size(1)});
    }
    TORCH_CHECK(smoothing >= 0 && smoothing <= 1, op, ": expected label_smoothing to be in [0, 1], but got ",
                smoothing);
    TORCH_CHECK_NOT_IMPLEMENTED(zloss_scale == 0, op, ": z-loss is not implemented, as on the chip; expected ",
                                "lse_square_scale_for_zloss to be 0, but got ", zloss_scale);
  }

  c10::SymInt loss_size() const { return reduction == Reduction::kNone ? scores.sym_size(0) : 1; }

  const char* op;
  Tensor scores;  // the logits or the log-probabilities
  Tensor target;
  Tensor weight;
  Reduction reduction;
  int64_t ignore_index;
  double smoothing;
};

// The validated targets, and their weights in the compute dtype.
struct Targets {
  explicit Targets(const Problem& problem) {
    const int64_t count = problem.scores.size(1);
    const Tensor given = problem.target.to(at::kLong).contiguous();
    counted = given.ne(problem.ignore_index);
    classes = given * counted;
    const Tensor outside = classes.lt(0).logical_or_(classes.ge(count));
    TORCH_CHECK_INDEX(!outside.any().item<bool>(), problem.op, ": expected each target to be in [0, ", count,
                      ") or to be ignore_index, but got ", classes.masked_select(outside)[0].item<int64_t>());
    const at::ScalarType dtype = compute_dtype(problem.scores);
    const Tensor weight = problem.weight.defined() ? problem.weight.to(dtype).contiguous() : Tensor();
    row_weight = weight.defined() ? where_counted(weight.index_select(0, classes)) : counted.to(dtype);
    if (problem.smoothing != 0) {
      smooth_weight = weight.defined() ? weight : at::ones({count}, row_weight.options());
    }
  }

  // Not a product, since an ignored row may hold anything.
  Tensor where_counted(const Tensor& values) const { return at::where(counted, values, 0); }

  kernels::CrossEntropyShape kernel_shape(kernels::Dtype dtype, const Tensor& scores) const {
    return {dtype, scores.size(0), scores.size(1), classes.const_data_ptr<int64_t>(),
            smooth_weight.defined() ? smooth_weight.const_data_ptr<float>() : nullptr};
  }

  Tensor counted;        // [rows], false if ignored
  Tensor classes;        // [rows], 0 if ignored
  Tensor row_weight;     // [rows], 0 if ignored
  Tensor smooth_weight;  // [classes], undefined without smoothing
};

namespace backward {

constexpr const char* kOp = "npu_cross_entropy_loss_backward";

// Of each row, as kernels::CrossEntropyBackward names them.
struct Factors {
  Tensor total;
  Tensor on_target;
  Tensor on_each;
};

Factors row_factors(const Problem& problem, const Targets& targets, const Tensor& grad_loss) {
  Tensor grad = grad_loss.to(compute_dtype(problem.scores)).flatten().expand_as(targets.counted).contiguous();
  if (problem.reduction == Reduction::kMean) {
    grad = grad / targets.row_weight.sum();
  }
  const Tensor on_target = grad * targets.row_weight * (1 - problem.smoothing);
  const Tensor on_each = grad * (problem.smoothing / static_cast<double>(problem.scores.size(1)));
  return {targets.smooth_weight.defined() ? on_target + on_each * targets.smooth_weight.sum() : on_target, on_target,
          on_each};
}

Tensor output(const Problem& problem, const Tensor& /*grad_loss*/) {
  return new_output(problem.scores, problem.scores.sym_sizes());
}

Tensor plain(const Problem& problem, const Tensor& grad_loss) {
  const Targets targets(problem);
  const Factors factors = row_factors(problem, targets, grad_loss);
  Tensor dx = widen(problem.scores).exp() * factors.total.unsqueeze(1);
  if (targets.smooth_weight.defined()) {
    dx -= factors.on_each.outer(targets.smooth_weight);
  }
  dx.scatter_add_(1, targets.classes.unsqueeze(1), -factors.on_target.unsqueeze(1));
  return output(problem, grad_loss).copy_(at::where(targets.counted.unsqueeze(1), dx, 0));
}

Tensor tuned(const Problem& problem, const Tensor& grad_loss) {
  const auto dtype = kernel_dtype(problem.scores);
  if (!dtype) {
    return plain(problem, grad_loss);
  }
  const Targets targets(problem);
  const Factors factors = row_factors(problem, targets, grad_loss);
  const Tensor log_prob = problem.scores.contiguous();
  Tensor dx = output(problem, grad_loss);
  kernels::launch(kernels::CrossEntropyBackward{
      targets.kernel_shape(*dtype, log_prob), log_prob.const_data_ptr(), targets.counted.const_data_ptr<bool>(),
      factors.total.const_data_ptr<float>(), factors.on_target.const_data_ptr<float>(),
      factors.on_each.const_data_ptr<float>(), dx.mutable_data_ptr()});
  return dx;
}

// The two z-loss tensors would be multiplied by its scale, which is zero.
template <auto kCompute>
Tensor checked(const Tensor& grad_loss, const Tensor& log_prob, const Tensor& target, const OptionalTensor& weight,
               const OptionalTensor& /*grad_zloss*/, const OptionalTensor& /*lse_for_zloss*/,
               std::string_view reduction, int64_t ignore_index, double smoothing, double zloss_scale) {
  const Problem problem(kOp, "log_prob", log_prob, target, weight, reduction, ignore_index, smoothing, zloss_scale);
  check_floating(kOp, "grad_loss", grad_loss);
  if (grad_loss.dim() != 0 || problem.reduction == Reduction::kNone) {
    check_shape(kOp, "grad_loss", grad_loss, {problem.loss_size()});
  }
  return kCompute(problem, grad_loss);
}

const bool registered =
    Operator(
        "npu::npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None, "
        "Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str reduction='mean', int ignore_index=-100, "
        "float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0) -> Tensor")
        .shapes<checked<output>>()
        .plain<checked<plain>>()
        .cpu<checked<tuned>>()
        .done();

}  // namespace backward

namespace forward {

constexpr const char* kOp = "npu_cross_entropy_loss";

struct Results {
  Tensor loss;
  Tensor log_prob;
};

// From each row's log_prob[target] and w . log_prob.
Tensor reduce(const Problem& problem, const Targets& targets, const Tensor& at_target, const Tensor& weighted) {
  Tensor loss = at_target * targets.row_weight * (problem.smoothing - 1);
  if (targets.smooth_weight.defined()) {
    loss -= weighted * (problem.smoothing / static_cast<double>(problem.scores.size(1)));
  }
  loss = targets.where_counted(loss);
  if (problem.reduction != Reduction::kNone) {
    loss = loss.sum(0, /*keepdim=*/true);
  }
  return (problem.reduction == Reduction::kMean ? loss / targets.row_weight.sum() : loss)
      .to(problem.scores.scalar_type());
}

Results outputs(const Problem& problem) {
  return {new_output(problem.scores, {problem.loss_size()}), new_output(problem.scores, problem.scores.sym_sizes())};
}

Results plain(const Problem& problem) {
  const Targets targets(problem);
  const Tensor log_prob = widen(problem.scores).contiguous().log_softmax(1);
  const Tensor at_target = log_prob.gather(1, targets.classes.unsqueeze(1)).squeeze(1);
  const Tensor weighted = targets.smooth_weight.defined() ? (log_prob * targets.smooth_weight).sum(1) : Tensor();
  return {reduce(problem, targets, at_target, weighted), log_prob.to(problem.scores.scalar_type())};
}

Results tuned(const Problem& problem) {
  const auto dtype = kernel_dtype(problem.scores);
  if (!dtype) {
    return plain(problem);
  }
  const Targets targets(problem);
  const Tensor logits = problem.scores.contiguous();
  const Tensor log_prob = new_output(logits, logits.sym_sizes());
  const Tensor at_target = new_output(logits, {logits.size(0)}, at::kFloat);
  const Tensor weighted = new_output(logits, {logits.size(0)}, at::kFloat);
  kernels::launch(kernels::CrossEntropy{targets.kernel_shape(*dtype, logits), logits.const_data_ptr(),
                                        log_prob.mutable_data_ptr(), at_target.mutable_data_ptr<float>(),
                                        weighted.mutable_data_ptr<float>()});
  return {reduce(problem, targets, at_target, weighted), log_prob};
}

template <auto kCompute>
std::tuple<Tensor, Tensor, Tensor, Tensor> checked(const Tensor& input, const Tensor& target,
                                                   const OptionalTensor& weight, std::string_view reduction,
                                                   int64_t ignore_index, double smoothing, double zloss_scale,
                                                   bool return_zloss) {
  const Problem problem(kOp, "input", input, target, weight, reduction, ignore_index, smoothing, zloss_scale);
  auto [loss, log_prob] = kCompute(problem);
  return {loss, log_prob, new_output(input, {return_zloss ? problem.loss_size() : 0}).zero_(), new_output(input, {0})};
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op =
      find_operator<decltype(backward::checked<backward::plain>)>("npu::npu_cross_entropy_loss_backward");
  const std::vector<c10::IValue>& args = saved.arguments;
  return {op.call(saved.grads[0], saved.results[1], args[1].toTensor(), args[2].toOptional<Tensor>(), {}, {},
                  args[3].toStringView(), args[4].toInt(), args[5].toDouble(), args[6].toDouble())};
}

const bool registered =
    Operator(
        "npu::npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean', "
        "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, "
        "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)")
        .shapes<checked<outputs>>()
        .plain<checked<plain>>()
        .cpu<checked<tuned>>()
        .done({.arguments = {0}, .formula = gradient, .saved_results = {1}, .sizes_only = {0}});

}  // namespace forward

}  // namespace
}  // namespace torch_npu::ops::this_file
