// The threads get equal numbers of equal blocks.
#include "kernels/cpu/gemm_blocks.h"

namespace torch_npu::kernels {

template <>
void run<kIsa>(const Gemm& task) {
  const int64_t threads = thread_count();
  const auto uneven = [&](int64_t blocks) { return 16 * (round_up(blocks, threads) - blocks) > blocks; };
  const Grid grid(task, [&](int64_t count) { return uneven(task.batch * count); });
  const int64_t blocks = task.batch * grid.count();
  const Workspaces spaces(blocks, grid.max_rows(), grid.max_columns(), task.k);
  const int64_t cost = grid.max_rows() * grid.max_columns() * task.k / kProductsPerElement;
  with_element_type(task.dtype, [&]<class T>(T) {
    parallel_for(blocks, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t index = i / grid.count();
        multiply_block<T>(task, index, grid.block(i % grid.count()), spaces.mine(),
                          [&](const Block& part, Panel<> sums) { finish_block<T>(task, index, part, sums); });
      }
    });
  });
}

}  // namespace torch_npu::kernels
