#include "kernels/cuda/skeleton.cuh"
#include "kernels/quantize.h"

namespace torch_npu::kernels::cuda {
namespace {

constexpr int kHeldToQuantize = 4;

NPU_SHARED bool is_int4(const Quantizer& quantizer) { return quantizer.high == 7; }

// Rounds to nearest even and saturates. The conversion makes NaN 0. A pack of one cannot be int4.
template <int kWidth>
NPU_DEVICE void store_integers(const Quantizer& quantizer, int64_t position, Floats<kWidth> values) {
  const auto low = static_cast<int>(quantizer.low);
  const auto high = static_cast<int>(quantizer.high);
  const auto bytes = make_pack<kWidth>(
      [&](int i) { return static_cast<uint8_t>(smaller(larger(__float2int_rn(values.of[i]), low), high)); });
  auto* y = reinterpret_cast<uint8_t*>(quantizer.y);
  if constexpr (kWidth > 1) {
    if (is_int4(quantizer)) {
      const auto joined = [&](int i) { return static_cast<uint8_t>(bytes.of[2 * i] % 16 + bytes.of[2 * i + 1] * 16); };
      return store_pack(y + position / 2, make_pack<kWidth / 2>(joined));
    }
  }
  store_pack(y + position, bytes);
}

template <class T, int kWidth>
__global__ void quantize_static(int64_t count, const Quantize task, const Divisor packs) {
  const Quantizer& quantizer = task.quantizer;
  const int64_t n = task.shape.columns;
  for_each_item(count, [&](int64_t row) {
    const int64_t column = packs.take_from(row) * kWidth;
    Floats<kWidth> v = load<kWidth>(static_cast<const T*>(task.x) + row * n + column);
    if (quantizer.scale != nullptr) {
      const Floats<kWidth> scale = load<kWidth>(group_row(quantizer.scale, quantizer, row, n) + column);
      v = quantizer.mode == QuantMode::kDivide ? make_pack<kWidth>([&](int i) { return v.of[i] / scale.of[i]; })
                                               : v * scale;
    }
    if (quantizer.offset != nullptr) {
      v = v + load<kWidth>(group_row(quantizer.offset, quantizer, row, n) + column);
    }
    store_integers(quantizer, row * n + column, v);
  });
}

// Unlike fmaxf, it keeps a NaN.
NPU_DEVICE float maximum(float a, float b) { return a > b || isnan(a) ? a : b; }

template <class T, int kWidth, QuantMode kMode>
__global__ void __launch_bounds__(kLargestBlock) quantize_dynamic(const Quantize task) {
  const Quantizer& quantizer = task.quantizer;
  const int64_t n = task.shape.columns;
  for_each_row(task.shape.rows, [&](int64_t row, bool active) {
    const T* x = static_cast<const T*>(task.x) + row * n;
    const auto held = hold_row<kWidth, kHeldToQuantize>(n, active, [&](int64_t i) { return load_pack<kWidth>(x + i); });
    const float* smoothing = group_row(quantizer.scale, quantizer, row, n);
    const auto smoothed = [&](int64_t i, Pack<T, kWidth> pack) {
      return smoothing != nullptr ? widen(pack) * load_constant<kWidth>(smoothing + i) : widen(pack);
    };
    const auto measure = [&](const auto& include) {
      held.each([&](int64_t i, Pack<T, kWidth> pack, int /*k*/) {
        const Floats<kWidth> v = smoothed(i, pack);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          include(v.of[j]);
        }
      });
    };
    const auto write = [&](const auto& fit) {
      held.each([&](int64_t i, Pack<T, kWidth> pack, int /*k*/) {
        const Floats<kWidth> v = smoothed(i, pack);
        store_integers(quantizer, row * n + i, make_pack<kWidth>([&](int j) { return fit(v.of[j]); }));
      });
    };
    const bool reports = active && threadIdx.x == 0;

    if constexpr (kMode == QuantMode::kSymmetric) {
      // Magnitudes are ordered as their bits, with NaN on top.
      uint32_t bits = 0;
      measure([&](float v) { bits = larger(bits, __float_as_uint(v) & 0x7fffffffU); });
      const float largest = __uint_as_float(team_reduce(bits, 0U, [](uint32_t a, uint32_t b) { return larger(a, b); }));
      if (reports) {
        quantizer.row_scale[row] = largest / quantizer.high;
      }
      const float factor = quantizer.high / largest;
      write([&](float v) { return v * factor; });
    } else {
      float most = -INFINITY;
      float most_negated = -INFINITY;
      measure([&](float v) {
        most = maximum(most, v);
        most_negated = maximum(most_negated, -v);
      });
      const auto of_team = [](float v) {
        return team_reduce(v, -INFINITY, [](float a, float b) { return maximum(a, b); });
      };
      const float least = -of_team(most_negated);
      const AsymmetricFit fit(quantizer, least, of_team(most));
      if (reports) {
        quantizer.row_scale[row] = fit.step;
        quantizer.row_offset[row] = fit.zero;
      }
      write([&](float v) { return v / fit.step + fit.zero; });
    }
  });
}

}  // namespace

// For int4 the inputs are aligned, so that no two threads share a byte.
template <>
void run(const Quantize& task, Gpu& gpu) {
  const QuantizeShape& shape = task.shape;
  const Quantizer& quantizer = task.quantizer;
  with_pack(shape.dtype, {task.x, quantizer.scale, quantizer.offset, quantizer.y}, {shape.columns},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              if (kWidth == 1 && is_int4(quantizer)) {
                throw std::logic_error("the CUDA kernel needs aligned tensors to write int4");
              }
              const int64_t packs = shape.columns / kWidth;
              const int64_t threads = divide_up(packs, kHeldToQuantize);
              if (quantizer.mode == QuantMode::kSymmetric) {
                launch_rows(gpu, quantize_dynamic<T, kWidth, QuantMode::kSymmetric>, shape.rows, threads, task);
              } else if (quantizer.mode == QuantMode::kAsymmetric) {
                launch_rows(gpu, quantize_dynamic<T, kWidth, QuantMode::kAsymmetric>, shape.rows, threads, task);
              } else {
                launch_items(gpu, quantize_static<T, kWidth>, shape.rows * packs, task, Divisor(packs));
              }
            });
}

}  // namespace torch_npu::kernels::cuda
