#include <mutex>
#include <vector>

#include "kernels/cuda/skeleton.cuh"
#include "kernels/survey.h"

namespace torch_npu::kernels::cuda {
namespace {

using Entry = unsigned long long;  // as the atomics spell it

// All but `rows` starts as zeros.
struct SurveyTables {
  int64_t* rows;
  Findings* findings;
  uint8_t* superseded;
  Entry* latest;  // a hash table of 2^bits entries: for each row, one more than the last position that names it
  unsigned bits;
};

NPU_DEVICE int64_t index_at(const SurveyIndices& task, int64_t position) {
  return task.int64 ? static_cast<const int64_t*>(task.indices)[position]
                    : static_cast<const int32_t*>(task.indices)[position];
}

// An entry keeps its row once it has one. Each meeting there marks the earlier position, so whatever the order of the
// threads, only the last position is left unmarked. The table is at most half full, so the search ends.
NPU_DEVICE void claim(const SurveyIndices& task, const SurveyTables& tables, int64_t position, int64_t row) {
  const Entry mine = position + 1;
  const uint64_t mask = (uint64_t{1} << tables.bits) - 1;
  for (uint64_t at = static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15U >> (64 - tables.bits);; at = (at + 1) & mask) {
    const Entry found = atomicCAS(tables.latest + at, Entry{0}, mine);
    if (found == 0) {
      return;
    }
    if (index_at(task, static_cast<int64_t>(found) - 1) == row) {
      tables.superseded[smaller(atomicMax(tables.latest + at, mine), mine) - 1] = 1;
      atomicMax(&tables.findings->repeated, 1U);
      return;
    }
  }
}

__global__ void survey_indices(int64_t count, const SurveyIndices task, const SurveyTables tables) {
  for_each_item(count, [&](int64_t position) {
    const int64_t index = index_at(task, position);
    const bool names_row = index >= 0 && index < task.rows;
    tables.rows[position] = names_row ? index : -1;
    if (index < task.first || index > task.last) {
      atomicMax(&tables.findings->refused, 1U);
    }
    if (names_row) {
      atomicAdd(&tables.findings->named, 1U);
      if (task.finds_repeats) {
        claim(task, tables, position, index);
      }
    }
  });
}

// Findings on their way to the host. Only a copy to pinned memory returns before it is done.
class Delivery {
 public:
  Delivery() { check(cudaEventCreateWithFlags(&arrived_, cudaEventDisableTiming)); }
  Delivery(const Delivery&) = delete;
  Delivery& operator=(const Delivery&) = delete;
  ~Delivery() { cudaEventDestroy(arrived_); }

  void start(const Findings* findings, cudaStream_t stream) {
    pinned_ = spares().take();
    check(cudaMemcpyAsync(pinned_, findings, sizeof(Findings), cudaMemcpyDeviceToHost, stream));
    check(cudaEventRecord(arrived_, stream));
  }

  // If this is never reached, the copy may still be running, so its memory is not used again.
  Findings wait() {
    check(cudaEventSynchronize(arrived_));
    const Findings findings = *pinned_;
    spares().give(pinned_);
    return findings;
  }

 private:
  // Pinned memory is never freed, which would wait for the whole GPU.
  class Spares {
   public:
    Findings* take() {
      const std::scoped_lock lock(mutex_);
      if (free_.empty()) {
        void* memory = nullptr;
        check(cudaHostAlloc(&memory, sizeof(Findings), cudaHostAllocPortable));
        return static_cast<Findings*>(memory);
      }
      Findings* spare = free_.back();
      free_.pop_back();
      return spare;
    }

    void give(Findings* spare) {
      const std::scoped_lock lock(mutex_);
      free_.push_back(spare);
    }

   private:
    std::mutex mutex_;
    std::vector<Findings*> free_;
  };

  static Spares& spares() {
    static auto* const all = new Spares();
    return *all;
  }

  cudaEvent_t arrived_ = nullptr;
  Findings* pinned_ = nullptr;
};

}  // namespace

template <>
void run(const SurveyIndices& task, Gpu& gpu) {
  const auto bits = static_cast<unsigned>(task.finds_repeats ? ceil_log2(2 * task.count) : 0);
  const auto table_bytes = static_cast<int64_t>(sizeof(Entry) << bits);
  const int64_t zeroed_bytes = table_bytes + static_cast<int64_t>(sizeof(Findings)) + task.count;
  auto* zeroed = workspace<uint8_t>(gpu, zeroed_bytes);
  const SurveyTables tables{workspace<int64_t>(gpu, task.count), reinterpret_cast<Findings*>(zeroed + table_bytes),
                            zeroed + table_bytes + sizeof(Findings), reinterpret_cast<Entry*>(zeroed), bits};
  check(cudaMemsetAsync(zeroed, 0, zeroed_bytes, stream_of(gpu)));
  launch_items(gpu, survey_indices, task.count, task, tables);

  const Survey survey{tables.rows, tables.superseded, tables.findings};
  if (task.findings == nullptr) {
    return task.use(task.context, survey);
  }
  Delivery delivery;
  delivery.start(tables.findings, stream_of(gpu));
  task.use(task.context, survey);
  *task.findings = delivery.wait();
}

}  // namespace torch_npu::kernels::cuda
