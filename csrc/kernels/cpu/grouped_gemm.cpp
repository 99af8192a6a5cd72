// The blocks of all groups form one queue, from which each thread takes the next. A small group is a single block, so
// its weights are widened once and no thread waits for another until the end.
#include "kernels/grouped_gemm.h"

#include "kernels/cpu/gemm_blocks.h"

namespace torch_npu::kernels {
namespace {

// With blocks of at most this fraction of a thread's share, threads finish close together.
constexpr double kBlockShare = 1.0 / 8;

// In multiply-adds. Widening b takes about as long as multiplying it by two more tiles of rows.
double work(const Gemm& task) { return static_cast<double>(task.m + 2 * kTileRows) * task.n * task.k; }

template <class Out>
void finish_group(const GroupGemm& group, const Block& part, const Panel<> sums) {
  for (int64_t i = 0; group.bias != nullptr && i < part.rows; ++i) {
    const auto plus = [](Vec sum, Vec bias) { return sum + bias; };
    map(part.columns, Output<float>(sums.row(i), 0), plus, sums.row(i), group.bias + part.first_column);
  }
  finish_block<Out>(group, 0, part, sums);
}

}  // namespace

template <>
void run<kIsa>(const GroupedGemm& task) {
  double total = 0;
  for (int64_t g = 0; g < task.count; ++g) {
    total += work(task.groups[g]);
  }
  const int64_t threads = total < 2 * kGrain * kProductsPerElement ? 1 : thread_count();
  const auto grid_of = [&](const Gemm& group) {
    return Grid(group,
                [&](int64_t blocks) { return threads > 1 && work(group) / blocks > kBlockShare * total / threads; });
  };
  int64_t blocks = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  for (int64_t g = 0; g < task.count; ++g) {
    const Grid grid = grid_of(task.groups[g]);
    blocks += grid.count();
    rows = larger(rows, grid.max_rows());
    columns = larger(columns, grid.max_columns());
    depth = larger(depth, task.groups[g].k);
  }
  const int64_t workers = smaller(threads, blocks);
  const Workspaces spaces(workers, rows, columns, depth);
  int64_t taken = 0;
  with_element_type(task.groups->dtype, [&]<class T>(T) {
    parallel_for(workers, kGrain, [&](int64_t /*begin*/, int64_t /*end*/) {
      const auto take = [&] { return __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED); };
      // `next` counts from the first block of the current group.
      int64_t passed = 0;
      int64_t next = take();
      for (const GroupGemm* group = task.groups; group != task.groups + task.count; ++group) {
        const Grid grid = grid_of(*group);
        for (; next < grid.count(); next = take() - passed) {
          multiply_block<T>(*group, 0, grid.block(next), spaces.mine(), [&](const Block& part, Panel<> sums) {
            task.float_out ? finish_group<float>(*group, part, sums) : finish_group<T>(*group, part, sums);
          });
        }
        passed += grid.count();
        next -= grid.count();
      }
    });
  });
}

}  // namespace torch_npu::kernels
