#include "kernels/cuda/skeleton.cuh"
#include "kernels/rms_norm.h"

namespace torch_npu::kernels::cuda {
namespace {

// 64 bytes a thread keep the memory busy, and let the largest team hold 32768 halves.
constexpr int kHeld = 4;

// Gamma stays in the cache, so one kernel can afford to serve both of its dtypes.
template <int kWidth, class T>
NPU_DEVICE Floats<kWidth> load_gamma(const RmsNormShape& shape, const void* gamma, int64_t column) {
  if (!std::is_same_v<T, float> && shape.float_gamma) {
    return load_constant<kWidth>(static_cast<const float*>(gamma) + column);
  }
  return load_constant<kWidth>(static_cast<const T*>(gamma) + column);
}

template <class T, int kWidth, bool kAdds>
__global__ void __launch_bounds__(kLargestBlock) rms_norm(const AddRmsNorm task) {
  const RmsNorm& norm = task.norm;
  const int64_t n = norm.shape.columns;
  for_each_row(norm.shape.rows, [&](int64_t row, bool active) {
    const int64_t start = row * n;
    const auto held = hold_row<kWidth, kHeld>(n, active, [&](int64_t i) {
      const Pack<T, kWidth> x = load_pack<kWidth>(static_cast<const T*>(norm.x) + start + i);
      return kAdds ? round_to<T>(widen(x) + load<kWidth>(static_cast<const T*>(task.addend) + start + i)) : x;
    });
    float squares = 0;
    held.each([&](int64_t i, Pack<T, kWidth> x, int /*k*/) {
      squares += dot(widen(x), widen(x));
      if (kAdds) {
        store_pack(static_cast<T*>(task.sum) + start + i, x);
      }
    });
    const float rstd = inverse_rms(team_sum(squares) / static_cast<float>(n), norm.epsilon);
    if (active && threadIdx.x == 0) {
      norm.rstd[row] = rstd;
    }
    held.each([&](int64_t i, Pack<T, kWidth> x, int /*k*/) {
      store(static_cast<T*>(norm.y) + start + i, widen(x) * rstd * load_gamma<kWidth, T>(norm.shape, norm.gamma, i));
    });
  });
}

template <bool kAdds>
void launch_rms_norm(const AddRmsNorm& task, const Gpu& gpu) {
  const RmsNorm& norm = task.norm;
  const RmsNormShape& shape = norm.shape;
  with_pack(shape.dtype, {norm.x, norm.gamma, norm.y, task.addend, task.sum}, {shape.columns},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              launch_rows(gpu, rms_norm<T, kWidth, kAdds>, shape.rows, divide_up(shape.columns / kWidth, kHeld), task);
            });
}

// A thread holds dy, x and dgamma for up to 16 columns. That takes 80 registers, and so leaves room for fewer threads.
template <int kWidth>
constexpr int kHeldBackward = kWidth == 8 ? 2 : 4;
constexpr int kLargestBackward = 768;

// Each team adds up dgamma over its own rows, and leaves that in its row of `partial`.
template <class T, int kWidth>
__global__ void __launch_bounds__(kLargestBackward) rms_norm_backward(const RmsNormBackward task, float* partial) {
  using Operands = Pair<Pack<T, kWidth>>;
  const int64_t n = task.shape.columns;
  partial += (int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * n;
  Floats<kWidth> dgamma[kHeldBackward<kWidth>] = {};
  for (int64_t i = column_of_pack<kWidth>(kHeldBackward<kWidth>); i < n; i += int64_t{blockDim.x} * kWidth) {
    store(partial + i, Floats<kWidth>{});
  }
  for_each_row(task.shape.rows, [&](int64_t row, bool active) {
    const int64_t start = row * n;
    const auto held = hold_row<kWidth, kHeldBackward<kWidth>>(n, active, [&](int64_t i) {
      return Operands{load_pack<kWidth>(static_cast<const T*>(task.dy) + start + i),
                      load_pack<kWidth>(static_cast<const T*>(task.x) + start + i)};
    });
    const auto gamma = [&](int64_t i) { return load_gamma<kWidth, T>(task.shape, task.gamma, i); };
    const float rstd = task.rstd[row];
    float products = 0;
    held.each(
        [&](int64_t i, Operands in, int /*k*/) { products += dot(widen(in.first) * gamma(i), widen(in.second)); });
    const float mean = team_sum(products) * rstd / static_cast<float>(n);
    held.each([&](int64_t i, Operands in, int k) {
      const Floats<kWidth> dy = widen(in.first);
      const Floats<kWidth> h = widen(in.second) * rstd;
      store(static_cast<T*>(task.dx) + start + i, rms_input_gradient(dy * gamma(i), h, mean, rstd));
      if (k < kHeldBackward<kWidth>) {
        dgamma[k] = dgamma[k] + dy * h;
      } else {
        store(partial + i, load<kWidth>(partial + i) + dy * h);
      }
    });
  });
#pragma unroll
  for (int k = 0; k < kHeldBackward<kWidth>; ++k) {
    if (const int64_t i = column_of_pack<kWidth>(k); i < n) {
      store(partial + i, dgamma[k]);
    }
  }
}

constexpr int kSummedRows = 16;

// Sums [rows, columns] to [gridDim.y, columns]. A block is a warp of columns by kSummedRows.
__global__ void sum_rows(const float* from, int64_t rows, int64_t columns, float* to) {
  __shared__ float totals[kSummedRows][kWarp];
  for (int64_t first = int64_t{blockIdx.x} * kWarp; first < columns; first += int64_t{gridDim.x} * kWarp) {
    const int64_t column = first + threadIdx.x;
    float total = 0;
    if (column < columns) {
      for (int64_t row = blockIdx.y * kSummedRows + threadIdx.y; row < rows; row += int64_t{gridDim.y} * kSummedRows) {
        total += from[row * columns + column];
      }
    }
    totals[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y == 0 && column < columns) {
      for (int y = 1; y < kSummedRows; ++y) {
        total += totals[y][threadIdx.x];
      }
      to[blockIdx.y * columns + column] = total;
    }
    __syncthreads();
  }
}

// Narrow rows leave many partial sums and few blocks of columns, so those are summed in two steps.
void launch_sum_rows(Gpu& gpu, const float* from, int64_t rows, int64_t columns, float* to) {
  const auto groups = static_cast<unsigned>(divide_up(rows, int64_t{32} * kSummedRows));
  float* sums = groups > 1 ? workspace<float>(gpu, groups * columns) : to;
  launch(gpu, sum_rows, {blocks_for(columns, kWarp), groups}, {kWarp, kSummedRows}, from, rows, columns, sums);
  if (groups > 1) {
    launch_sum_rows(gpu, sums, groups, columns, to);
  }
}

}  // namespace

template <>
void run(const RmsNorm& task, Gpu& gpu) {
  launch_rms_norm<false>({task, nullptr, nullptr}, gpu);
}

template <>
void run(const AddRmsNorm& task, Gpu& gpu) {
  launch_rms_norm<true>(task, gpu);
}

template <>
void run(const RmsNormBackward& task, Gpu& gpu) {
  const RmsNormShape& shape = task.shape;
  with_pack(shape.dtype, {task.dy, task.x, task.gamma, task.dx}, {shape.columns},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              // Only as many blocks as run at once, since each team costs a row of partial sums.
              const dim3 block = teams_of(divide_up(shape.columns / kWidth, kHeldBackward<kWidth>), kLargestBackward);
              const int64_t resident = multiprocessors() * (kLargestBackward / (block.x * block.y));
              const int64_t blocks = smaller(divide_up(shape.rows, block.y), resident);
              auto* partial = workspace<float>(gpu, blocks * block.y * shape.columns);
              launch(gpu, rms_norm_backward<T, kWidth>, static_cast<unsigned>(blocks), block, task, partial);
              launch_sum_rows(gpu, partial, blocks * block.y, shape.columns, task.dgamma);
            });
}

}  // namespace torch_npu::kernels::cuda
