#include "ops/moe/rows.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cstring>

#include "kernels/moe.h"
#include "ops/quant/encoding.h"

namespace torch_npu::ops::moe {
namespace {

// The plain definitions send dropped slots to one more row, past the last.
Tensor padded_index(const Routes& routes, const Tensor& like) {
  const Tensor rows = index_tensor(routes.rows, like);
  return rows.masked_fill(rows < 0, routes.row_count);
}

Tensor dropped_slots(const Routes& routes, const Tensor& like) {
  return (index_tensor(routes.rows, like) < 0).view({routes.tokens, routes.k});
}

// [tokens, k, columns], with zeros for dropped slots.
Tensor rows_of_slots(const Tensor& x, const Routes& routes) {
  const Tensor padded = at::constant_pad_nd(x, {0, 0, 0, 1});
  return padded.index_select(0, padded_index(routes, x)).view({routes.tokens, routes.k, x.size(1)});
}

Tensor plain_spread(const Tensor& x, const Routes& routes) {
  Tensor out = x.new_zeros({routes.row_count + 1, x.size(1)});
  out.index_copy_(0, padded_index(routes, x), x.unsqueeze(1).expand({-1, routes.k, -1}).flatten(0, 1));
  return out.narrow(0, 0, routes.row_count).clone();
}

Tensor plain_combine(const Tensor& x, const Routes& routes, const Terms& terms) {
  Tensor slots = widen(rows_of_slots(x, routes));
  if (terms.bias.defined()) {
    slots = slots + terms.bias.index_select(0, index_tensor(terms.experts, x)).view_as(slots);
  }
  if (terms.weights.defined()) {
    const Tensor weights = terms.weights.to(slots.scalar_type()).unsqueeze(2);
    const Tensor unread =
        terms.bias.defined() ? weights == 0 : (weights == 0).logical_or(dropped_slots(routes, x).unsqueeze(2));
    slots = (slots * weights).masked_fill(unread, 0);
  }
  Tensor out = slots.sum(1);
  for (const Tensor& skip : terms.skips) {
    out = skip.defined() ? out + skip : out;
  }
  return out.to(x.scalar_type()).contiguous();
}

std::tuple<Tensor, Tensor> plain_backward(const Tensor& grad, const Routes& routes, const Tensor& x,
                                          const Tensor& weights) {
  Tensor slots = widen(grad).unsqueeze(1).expand({-1, routes.k, -1});
  Tensor dweights;
  if (weights.defined()) {
    dweights =
        (slots * rows_of_slots(x, routes)).sum(2).masked_fill(dropped_slots(routes, x), 0).to(weights.scalar_type());
    slots = slots * weights.to(slots.scalar_type()).unsqueeze(2);
  }
  const Tensor dx = slots.new_zeros({routes.row_count + 1, grad.size(1)})
                        .index_add(0, padded_index(routes, grad), slots.flatten(0, 1));
  return {dx.narrow(0, 0, routes.row_count).to(grad.scalar_type(), /*non_blocking=*/false, /*copy=*/true), dweights};
}

kernels::Slots kernel_slots(const Routes& routes) { return {routes.tokens, routes.k, routes.rows.data()}; }

// Rows like those of x, of which the ones that no slot names are zero. Undefined if two slots name the same one.
Tensor rows_to_fill(const Tensor& x, const Routes& routes) {
  std::vector<bool> named(routes.row_count);
  for (const int64_t row : routes.rows) {
    if (row >= 0) {
      if (named[row]) {
        return {};
      }
      named[row] = true;
    }
  }
  Tensor out = new_output(x, {routes.row_count, x.size(1)});
  const size_t row_bytes = x.size(1) * x.itemsize();
  for (int64_t row = 0; row < routes.row_count; ++row) {
    if (!named[row]) {
      std::memset(static_cast<char*>(out.mutable_data_ptr()) + row * row_bytes, 0, row_bytes);
    }
  }
  return out;
}

Tensor dense(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? tensor.to(dtype).contiguous() : tensor;
}

}  // namespace

Routes::Routes(int64_t tokens, int64_t k, Indices rows, int64_t row_count)
    : tokens(tokens), k(k), rows(std::move(rows)), row_count(row_count) {
  std::ranges::replace_if(this->rows, [&](int64_t row) { return row < 0 || row >= row_count; }, -1);
}

Tensor spread_rows(Path path, const Tensor& x, const Routes& routes) {
  if (x.numel() == 0) {
    return x.new_zeros({routes.row_count, x.size(1)});
  }
  if (path == Path::kPlain) {
    return plain_spread(x, routes);
  }
  Tensor out = rows_to_fill(x, routes);
  TORCH_INTERNAL_ASSERT(out.defined());
  const Tensor source = x.contiguous();
  kernels::launch(kernels::SpreadRows{kernel_slots(routes), x.size(1) * x.element_size(), routes.row_count,
                                      source.const_data_ptr(), out.mutable_data_ptr()});
  return out;
}

Tensor combine_rows(Path path, const Tensor& x, const Routes& routes, const Terms& terms) {
  const auto dtype = kernel_dtype(x);
  if (path == Path::kPlain || !dtype || x.numel() == 0 || routes.rows.empty()) {
    return plain_combine(x, routes, terms);
  }
  Tensor out = new_output(x, {routes.tokens, x.size(1)});
  const Tensor rows = x.contiguous();
  const Tensor weights = dense(terms.weights, at::kFloat);
  const Tensor bias = dense(terms.bias, x.scalar_type());
  const Tensor skips[] = {dense(terms.skips[0], x.scalar_type()), dense(terms.skips[1], x.scalar_type())};
  kernels::launch(kernels::CombineRows{.slots = kernel_slots(routes),
                                       .dtype = *dtype,
                                       .columns = x.size(1),
                                       .x = rows.const_data_ptr(),
                                       .weights = data_or_null<float>(weights),
                                       .bias = data_or_null<void>(bias),
                                       .experts = terms.experts.data(),
                                       .skips = {data_or_null<void>(skips[0]), data_or_null<void>(skips[1])},
                                       .out = out.mutable_data_ptr()});
  return out;
}

std::tuple<Tensor, Tensor> combine_rows_backward(Path path, const Tensor& grad, const Routes& routes, const Tensor& x,
                                                 const Tensor& weights) {
  const auto dtype = kernel_dtype(grad);
  const Tensor dx = path == Path::kTuned && dtype && grad.numel() > 0 ? rows_to_fill(grad, routes) : Tensor();
  if (!dtype || !dx.defined()) {
    return plain_backward(grad, routes, x, weights);
  }
  const Tensor dout = grad.contiguous();
  const Tensor factors = dense(weights, at::kFloat);
  const Tensor rows = weights.defined() ? x.contiguous() : Tensor();
  const Tensor dweights = new_output(grad, {weights.defined() ? routes.tokens : 0, routes.k}, at::kFloat);
  kernels::launch(kernels::CombineRowsBackward{.slots = kernel_slots(routes),
                                               .dtype = *dtype,
                                               .columns = grad.size(1),
                                               .x_rows = routes.row_count,
                                               .dout = dout.const_data_ptr(),
                                               .x = data_or_null<void>(rows),
                                               .weights = data_or_null<float>(factors),
                                               .dx = dx.mutable_data_ptr(),
                                               .dweights = dweights.mutable_data_ptr<float>()});
  return {dx, weights.defined() ? dweights.to(weights.scalar_type()) : Tensor()};
}

}  // namespace torch_npu::ops::moe
