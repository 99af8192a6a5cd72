// The pointwise part of LSTM and GRU cells. PyTorch asks every accelerator for these, and the CPU has none.
// Gates are [batch, gates * hidden], in PyTorch's order, and states are [batch, hidden].
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_gru_cell_backward.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell_backward_impl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr int64_t kLstmGates = 4;  // input, forget, cell, output
constexpr int64_t kGruGates = 3;   // reset, update, new
constexpr int64_t kGruSaved = 5;   // those three, the old state, and the hidden part of the new gate

void check_state(const char* op, const Tensor& state) {
  check_floating(op, "the state", state);
  TORCH_CHECK(state.dim() == 2, op, ": expected a state of shape [batch, hidden], but got ", state.sym_sizes());
}

c10::SymDimVector gates_shape(const Tensor& state, int64_t gates) {
  return {state.sym_size(0), state.sym_size(1) * gates};
}

void check_cell(const char* op, int64_t gates, const Tensor& input_gates, const Tensor& hidden_gates,
                const Tensor& state, const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  check_state(op, state);
  check_shape(op, "input_gates", input_gates, gates_shape(state, gates));
  check_shape(op, "hidden_gates", hidden_gates, gates_shape(state, gates));
  for (const Tensor& bias : {input_bias.value_or(Tensor()), hidden_bias.value_or(Tensor())}) {
    if (bias.defined()) {
      check_shape(op, "a bias", bias, {input_gates.sym_size(1)});
    }
  }
}

Tensor with_bias(const Tensor& gates, const OptionalTensor& bias) {
  return bias.has_value() && bias->defined() ? widen(gates) + widen(*bias) : widen(gates);
}

Tensor new_bias_gradient(const Tensor& grad_gates, bool has_bias) {
  return has_bias ? new_output(grad_gates, {grad_gates.sym_size(1)}) : Tensor();
}

Tensor sum_batch_into(const Tensor& out, const Tensor& grad_gates) {
  return out.defined() ? out.copy_(grad_gates.sum(0)) : out;
}

// The derivatives of sigmoid and tanh, from their values.
Tensor sigmoid_slope(const Tensor& y) { return y * (1 - y); }
Tensor tanh_slope(const Tensor& y) { return 1 - y.square(); }

bool is_given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

// PyTorch's CUDA kernels save the same workspaces, and take tensors of one dtype.
bool suits_cuda(const Tensor& state, std::initializer_list<OptionalTensor> others) {
  return state.numel() > 0 && std::ranges::all_of(others, [&](const OptionalTensor& other) {
           return !other.has_value() || !other->defined() || other->dtype() == state.dtype();
         });
}

// They also take both biases or neither.
template <auto kOutputs, auto kPlain, auto kKernel>
auto cuda_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& state,
               const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  kOutputs(input_gates, hidden_gates, state, input_bias, hidden_bias);
  const bool suits = suits_cuda(state, {input_gates, hidden_gates, input_bias, hidden_bias}) &&
                     is_given(input_bias) == is_given(hidden_bias);
  return (suits ? kKernel : kPlain)(input_gates, hidden_gates, state, input_bias, hidden_bias);
}

// cy = f * cx + i * g,  hy = o * tanh(cy). The workspace is the activated gates.
namespace lstm {

using Results = std::tuple<Tensor, Tensor, Tensor>;

Results outputs(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx,
                const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  check_cell("_thnn_fused_lstm_cell", kLstmGates, input_gates, hidden_gates, cx, input_bias, hidden_bias);
  return {new_output(cx, cx.sym_sizes()), new_output(cx, cx.sym_sizes()), new_output(cx, input_gates.sym_sizes())};
}

Results plain(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx, const OptionalTensor& input_bias,
              const OptionalTensor& hidden_bias) {
  const auto [hy, cy, workspace] = outputs(input_gates, hidden_gates, cx, input_bias, hidden_bias);
  const Tensor gates = with_bias(input_gates, input_bias) + with_bias(hidden_gates, hidden_bias);
  const auto gate = gates.tensor_split(kLstmGates, 1);
  const Tensor cell = gate[1].sigmoid_() * widen(cx) + gate[0].sigmoid_() * gate[2].tanh_();
  hy.copy_(gate[3].sigmoid_() * cell.tanh());
  return {hy, cy.copy_(cell), workspace.copy_(gates)};
}

// The gradients of the gates, cx and the biases.
Results backward_outputs(const OptionalTensor& grad_hy, const OptionalTensor& grad_cy, const Tensor& cx,
                         const Tensor& cy, const Tensor& workspace, bool has_bias) {
  const char* op = "_thnn_fused_lstm_cell_backward_impl";
  check_state(op, cx);
  check_shape(op, "workspace", workspace, gates_shape(cx, kLstmGates));
  for (const Tensor& state : {cy, grad_hy.value_or(Tensor()), grad_cy.value_or(Tensor())}) {
    if (state.defined()) {
      check_shape(op, "every state and its gradient", state, cx.sym_sizes());
    }
  }
  const Tensor grad_gates = new_output(workspace, workspace.sym_sizes());
  return {grad_gates, new_output(cx, cx.sym_sizes()), new_bias_gradient(grad_gates, has_bias)};
}

Results backward(const OptionalTensor& grad_hy, const OptionalTensor& grad_cy, const Tensor& cx, const Tensor& cy,
                 const Tensor& workspace, bool has_bias) {
  const auto [grad_gates, grad_cx, grad_bias] = backward_outputs(grad_hy, grad_cy, cx, cy, workspace, has_bias);
  const auto gate = widen(workspace).tensor_split(kLstmGates, 1);
  const Tensor squashed = widen(cy).tanh();
  const auto or_zeros = [&](const OptionalTensor& grad) {
    return grad.has_value() && grad->defined() ? widen(*grad) : at::zeros_like(squashed);
  };
  const Tensor dh = or_zeros(grad_hy);
  const Tensor dc = or_zeros(grad_cy) + dh * gate[3] * tanh_slope(squashed);
  const Tensor gates = at::cat({dc * gate[2] * sigmoid_slope(gate[0]), dc * widen(cx) * sigmoid_slope(gate[1]),
                                dc * gate[0] * tanh_slope(gate[2]), dh * squashed * sigmoid_slope(gate[3])},
                               1);
  return {grad_gates.copy_(gates), grad_cx.copy_(dc * gate[1]), sum_batch_into(grad_bias, gates)};
}

Results cuda_backward(const OptionalTensor& grad_hy, const OptionalTensor& grad_cy, const Tensor& cx, const Tensor& cy,
                      const Tensor& workspace, bool has_bias) {
  backward_outputs(grad_hy, grad_cy, cx, cy, workspace, has_bias);
  const bool suits = suits_cuda(cx, {grad_hy, grad_cy, cy, workspace}) && (is_given(grad_hy) || is_given(grad_cy));
  return (suits ? at::_thnn_fused_lstm_cell_backward_impl : backward)(grad_hy, grad_cy, cx, cy, workspace, has_bias);
}

const bool forward_registered =
    Operator(
        "_npu_aten::_thnn_fused_lstm_cell(Tensor input_gates, Tensor hidden_gates, Tensor cx, "
        "Tensor? input_bias=None, Tensor? hidden_bias=None) -> (Tensor, Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cuda<cuda_cell<outputs, plain, at::_thnn_fused_lstm_cell>>()
        .done();

const bool backward_registered =
    Operator(
        "_npu_aten::_thnn_fused_lstm_cell_backward_impl(Tensor? grad_hy, Tensor? grad_cy, Tensor cx, Tensor cy, "
        "Tensor workspace, bool has_bias) -> (Tensor, Tensor, Tensor)")
        .shapes<backward_outputs>()
        .plain<backward>()
        .cuda<cuda_backward>()
        .done();

}  // namespace lstm

// n = tanh(input_n + r * hidden_n),  hy = n + z * (hx - n)
namespace gru {

std::tuple<Tensor, Tensor> outputs(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
                                   const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  check_cell("_thnn_fused_gru_cell", kGruGates, input_gates, hidden_gates, hx, input_bias, hidden_bias);
  return {new_output(hx, hx.sym_sizes()), new_output(hx, gates_shape(hx, kGruSaved))};
}

std::tuple<Tensor, Tensor> plain(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
                                 const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const auto [hy, workspace] = outputs(input_gates, hidden_gates, hx, input_bias, hidden_bias);
  const auto input = with_bias(input_gates, input_bias).tensor_split(kGruGates, 1);
  const auto hidden = with_bias(hidden_gates, hidden_bias).tensor_split(kGruGates, 1);
  const Tensor r = (input[0] + hidden[0]).sigmoid();
  const Tensor z = (input[1] + hidden[1]).sigmoid();
  const Tensor n = (input[2] + r * hidden[2]).tanh();
  return {hy.copy_(n + z * (widen(hx) - n)), workspace.copy_(at::cat({r, z, n, widen(hx), hidden[2]}, 1))};
}

// The gradients of the input gates, the hidden gates, hx and the two biases.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

Gradients backward_outputs(const Tensor& grad_hy, const Tensor& workspace, bool has_bias) {
  const char* op = "_thnn_fused_gru_cell_backward";
  check_state(op, grad_hy);
  check_shape(op, "workspace", workspace, gates_shape(grad_hy, kGruSaved));
  const Tensor gates = new_output(workspace, gates_shape(grad_hy, kGruGates));
  return {gates, new_output(gates, gates.sym_sizes()), new_output(grad_hy, grad_hy.sym_sizes()),
          new_bias_gradient(gates, has_bias), new_bias_gradient(gates, has_bias)};
}

Gradients backward(const Tensor& grad_hy, const Tensor& workspace, bool has_bias) {
  const auto [input_gates, hidden_gates, hx, input_bias, hidden_bias] = backward_outputs(grad_hy, workspace, has_bias);
  const auto saved = widen(workspace).tensor_split(kGruSaved, 1);
  const Tensor& r = saved[0];
  const Tensor& z = saved[1];
  const Tensor& n = saved[2];
  const Tensor dh = widen(grad_hy);
  const Tensor dn = dh * (1 - z) * tanh_slope(n);
  const Tensor dz = dh * (saved[3] - n) * sigmoid_slope(z);
  const Tensor dr = dn * saved[4] * sigmoid_slope(r);
  const Tensor input = at::cat({dr, dz, dn}, 1);
  const Tensor hidden = at::cat({dr, dz, dn * r}, 1);
  return {input_gates.copy_(input), hidden_gates.copy_(hidden), hx.copy_(dh * z), sum_batch_into(input_bias, input),
          sum_batch_into(hidden_bias, hidden)};
}

Gradients cuda_backward(const Tensor& grad_hy, const Tensor& workspace, bool has_bias) {
  backward_outputs(grad_hy, workspace, has_bias);
  return (suits_cuda(grad_hy, {workspace}) ? at::_thnn_fused_gru_cell_backward : backward)(grad_hy, workspace,
                                                                                           has_bias);
}

const bool forward_registered =
    Operator(
        "_npu_aten::_thnn_fused_gru_cell(Tensor input_gates, Tensor hidden_gates, Tensor hx, "
        "Tensor? input_bias=None, Tensor? hidden_bias=None) -> (Tensor, Tensor)")
        .shapes<outputs>()
        .plain<plain>()
        .cuda<cuda_cell<outputs, plain, at::_thnn_fused_gru_cell>>()
        .done();

const bool backward_registered =
    Operator(
        "_npu_aten::_thnn_fused_gru_cell_backward(Tensor grad_hy, Tensor workspace, bool has_bias) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)")
        .shapes<backward_outputs>()
        .plain<backward>()
        .cuda<cuda_backward>()
        .done();

}  // namespace gru

}  // namespace
}  // namespace torch_npu::ops::this_file
