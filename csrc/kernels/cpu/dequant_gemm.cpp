// Weights are turned into floats on their way into a register or a panel, so no wide copy of them reaches memory.
#include "kernels/cpu/quant_gemm_core.h"

namespace torch_npu::kernels {
namespace {

template <bool kInt4>
struct Dequantized {
  using Words = Vec;
  static constexpr int64_t kPerWord = 1;
  static constexpr int64_t kMaxDotRows = 8;

  explicit Dequantized(const DequantGemm& task)
      : a(task.a), matrix(task.b), k(task.k), group(task.group), scale(task.scale), offset(task.offset) {}

  NPU_INLINE const int8_t* address(int64_t line, uint64_t position) const {
    return matrix.data + line * matrix.line_bytes + position / (kInt4 ? 2 : 1);
  }

  NPU_INLINE static const float* at(const GroupValues& values, int64_t index, int64_t column) {
    return values.data + index * values.group_stride + column * values.column_stride;
  }

  NPU_INLINE Vec left(int64_t row, int64_t p, int64_t count) const { return load(a + row * k + p, count); }

  NPU_INLINE Vec along(int64_t p, int64_t column, int64_t index, int64_t count) const {
    const Vec values = load_integers<kInt4>(address(column, 0), p, count);
    return keep_first((values + *at(offset, index, column)) * *at(scale, index, column), count);
  }

  NPU_INLINE Vec across(int64_t p, int64_t column, int64_t index, int64_t count) const {
    const Vec values = load_integers<kInt4>(address(p, 0), column, count);
    return (values + load(at(offset, index, 0) + column, count)) * load(at(scale, index, 0) + column, count);
  }

  NPU_INLINE static Vec multiply_add(Vec sums, Vec left, Vec right) { return sums + left * right; }

  static void multiply(const Panel<> a, const Panel<> b, const Strip strip, const Panel<> sums, bool add) {
    multiply_strip(a, b, strip, sums, add);
  }

  const float* a;
  IntegerMatrix matrix;
  int64_t k;
  int64_t group;
  GroupValues scale;
  GroupValues offset;
};

}  // namespace

template <>
void run<kIsa>(const DequantGemm& task) {
  if (task.int4) {
    QuantProduct(task, Dequantized<true>(task)).compute();
  } else {
    QuantProduct(task, Dequantized<false>(task)).compute();
  }
}

}  // namespace torch_npu::kernels
