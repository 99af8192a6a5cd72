#include "ops/quant/quantizer.h"

#include "ops/launcher.h"

namespace torch_npu::ops {
namespace {

float lowest(at::ScalarType dtype) { return dtype == kInt4 ? -8 : dtype == at::kByte ? 0 : -128; }
float highest(at::ScalarType dtype) { return dtype == kInt4 ? 7 : dtype == at::kByte ? 255 : 127; }

// Returns the values to round, and writes the scale and the offset.
Tensor fit_range(const Tensor& v, const Quantization& how, const Quantized& out) {
  const double high = highest(how.dtype);
  const auto write = [](const Tensor& to, const Tensor& values) { to.copy_(values.reshape(to.sizes())); };
  const Tensor runs = how.extent == Extent::kTensor ? v.flatten() : v;
  const int64_t dim = how.extent == Extent::kChannel ? -2 : -1;
  // A run without elements is treated as zeros.
  const Tensor measured = runs.size(dim) == 0 ? runs.sum(dim, /*keepdim=*/true) : runs;
  if (how.mode == QuantMode::kSymmetric) {
    const Tensor largest = measured.abs().amax(dim, /*keepdim=*/true);
    write(out.scale, largest / high);
    return v * (high / largest);
  }
  const Tensor most = measured.amax(dim, /*keepdim=*/true);
  const Tensor range = most - measured.amin(dim, /*keepdim=*/true);
  const Tensor step = (range / (high - lowest(how.dtype))).clamp_min(kernels::kLeastAsymmetricScale);
  const Tensor zero = high - most / step;
  write(out.scale, step);
  write(out.offset, zero);
  return v / step + zero;
}

void plain(const Tensor& x, const Quantization& how, const Quantized& out) {
  Tensor v = widen(x);
  const auto parameter = [&](const Tensor& values) {
    return (how.groups.defined() ? values.index_select(0, how.groups).view(x.sizes()) : values).to(v.scalar_type());
  };
  if (how.scale.defined()) {
    v = how.mode == QuantMode::kDivide ? v / parameter(how.scale) : v * parameter(how.scale);
  }
  if (how.offset.defined()) {
    v = v + parameter(how.offset);
  }
  if (how.mode == QuantMode::kSymmetric || how.mode == QuantMode::kAsymmetric) {
    v = fit_range(v, how, out);
  }
  out.values.copy_(round_to(v, how.dtype).reshape(out.values.sizes()));
}

Tensor kernel_table(const Tensor& values, const Quantization& how, int64_t n) {
  return kernel_vector(values, values.defined() && how.groups.defined() ? values.numel() : n);
}

template <class T>
T* mutable_or_null(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.mutable_data_ptr()) : nullptr;
}

// Otherwise a GPU's threads would each take one element, and two int4 share a byte.
bool is_aligned(const kernels::Quantize& task) {
  const std::initializer_list<const void*> all{task.x, task.quantizer.scale, task.quantizer.offset, task.quantizer.y};
  return std::ranges::all_of(all, [](const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; });
}

}  // namespace

at::ScalarType dynamic_dtype(const char* op, const char* name, std::optional<int64_t> id) {
  const at::ScalarType dtype = id ? parse_dtype(op, name, *id) : at::kChar;
  TORCH_CHECK(dtype == at::kChar || dtype == kInt4, op, ": expected ", name, " to be int8 or quint4x2, but got ",
              dtype);
  return dtype;
}

Quantized new_quantized(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, const Quantization& how) {
  check_output_size(op, sizes);
  Quantized out{new_quantized(op, like, sizes, how.dtype)};
  if (how.mode != QuantMode::kSymmetric && how.mode != QuantMode::kAsymmetric) {
    return out;
  }
  c10::SymDimVector shape(sizes.slice(0, sizes.size() - 1));
  if (how.extent == Extent::kChannel) {
    shape.back() = sizes.back();
  } else if (how.extent == Extent::kTensor) {
    shape.assign(1, 1);
  }
  check_output_size(op, shape);
  out.scale = new_output(like, shape, compute_dtype(like));
  if (how.mode == QuantMode::kAsymmetric) {
    out.offset = new_output(like, shape, compute_dtype(like));
  }
  return out;
}

void check_group_index(const char* op, const Tensor& group_index) {
  const at::ScalarType dtype = group_index.scalar_type();
  TORCH_CHECK(group_index.dim() == 1 && (dtype == at::kInt || dtype == at::kLong), op,
              ": expected group_index to be a vector of int32 or int64, but got ", dtype, " of shape ",
              group_index.sym_sizes());
}

Tensor row_groups(const char* op, const Tensor& sizes, bool cumulative, int64_t rows) {
  const Tensor values = sizes.to(at::kCPU, at::kLong).contiguous();
  const Tensor groups = at::empty({rows}, values.options());
  int64_t* next = groups.mutable_data_ptr<int64_t>();
  int64_t done = 0;
  for (int64_t group = 0; group < values.numel(); ++group) {
    const int64_t value = values.const_data_ptr<int64_t>()[group];
    const int64_t least = cumulative ? done : 0;
    const int64_t most = cumulative ? rows : rows - done;
    TORCH_CHECK(value >= least && value <= most, op, ": expected group_index[", group, "] to be from ", least, " to ",
                most, ", but got ", value);
    next = std::fill_n(next, value - least, group);
    done += value - least;
  }
  TORCH_CHECK(!cumulative || done == rows, op, ": expected group_index to end at the number of rows, ", rows,
              ", but got ", done);
  return groups.narrow(0, 0, done).to(sizes.device());
}

void quantize(Path path, const Tensor& x, const Quantization& how, const Quantized& out) {
  const auto dtype = kernel_dtype(x);
  if (path != Path::kTuned || !dtype || x.dim() == 0 || x.numel() == 0 || how.dtype == at::kInt ||
      how.extent != Extent::kToken) {
    return plain(x, how, out);
  }
  const int64_t n = x.size(-1);
  const Tensor rows = x.contiguous();
  const KernelQuantizer quantizer(how, out, n);
  const kernels::Quantize task{{*dtype, x.numel() / n, n}, rows.const_data_ptr(), quantizer.task()};
  x.is_cuda() && how.dtype == kInt4 && !is_aligned(task) ? plain(x, how, out) : Launcher(x).launch(task);
}

KernelQuantizer::KernelQuantizer(const Quantization& how, const Quantized& out, int64_t n)
    : scale_(kernel_table(how.scale, how, n)),
      offset_(kernel_table(how.offset, how, n)),
      task_{.mode = how.mode,
            .low = lowest(how.dtype),
            .high = highest(how.dtype),
            .groups = data_or_null<int64_t>(how.groups),
            .scale = data_or_null(scale_),
            .offset = data_or_null(offset_),
            .y = mutable_or_null<int8_t>(out.values),
            .row_scale = mutable_or_null<float>(out.scale),
            .row_offset = mutable_or_null<float>(out.offset)} {}

}  // namespace torch_npu::ops
