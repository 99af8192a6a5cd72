// A thread copies one word of one row.
#include "kernels/cache.h"
#include "kernels/cuda/skeleton.cuh"

namespace torch_npu::kernels::cuda {
namespace {

// A ByteLayout whose innermost dimension counts in steps of `unit`.
class Offsets {
 public:
  Offsets(const ByteLayout& layout, int64_t unit) : rank_(layout.rank) {
    for (int d = 0; d < rank_; ++d) {
      sizes_[d] = Divisor(d == 0 ? layout.sizes[d] / unit : layout.sizes[d]);
      strides_[d] = d == 0 ? layout.strides[d] * unit : layout.strides[d];
    }
  }

  int64_t count() const {
    int64_t product = 1;
    for (const Divisor& size : sizes_) {
      product *= size.value();
    }
    return product;
  }

  // The outermost dimension, which is the only one of a dense cache, needs no division.
  NPU_DEVICE int64_t operator[](int64_t number) const {
    int64_t offset = 0;
#pragma unroll
    for (int d = 0; d < ByteLayout::kMaxRank; ++d) {
      if (d == rank_ - 1) {
        return offset + number * strides_[d];
      }
      offset += sizes_[d].take_from(number) * strides_[d];
    }
    return offset;
  }

 private:
  int rank_;
  Divisor sizes_[ByteLayout::kMaxRank];
  int64_t strides_[ByteLayout::kMaxRank] = {};
};

struct Copy {
  Copy(const RowCopy& copy, int64_t word_bytes)
      : rows(copy.rows, 1),
        words(copy.bytes, word_bytes),
        word_count(words.count()),
        slice_stride(copy.slice_stride),
        from(static_cast<const char*>(copy.from)),
        to(static_cast<char*>(copy.to)) {}

  Offsets rows;
  Offsets words;
  Divisor word_count;
  int64_t slice_stride;
  const char* from;
  char* to;
};

template <class Word>
__global__ void scatter_rows(int64_t count, const Copy copy, const Survey survey) {
  for_each_item(count, [&](int64_t slice) {
    const int64_t word = copy.word_count.take_from(slice);
    const Word value = reinterpret_cast<const Word*>(copy.from + slice * copy.slice_stride)[word];
    const int64_t row = survey.rows[slice];
    // A sum and not a chain of conditions, so that no load waits for another.
    if (survey.findings->refused + survey.superseded[slice] + (row < 0 ? 1 : 0) == 0) {
      *reinterpret_cast<Word*>(copy.to + copy.rows[row] + copy.words[word]) = value;
    }
  });
}

template <class Word>
__global__ void gather_rows(int64_t count, const Copy copy, const int64_t* rows) {
  for_each_item(count, [&](int64_t slice) {
    const int64_t word = copy.word_count.take_from(slice);
    reinterpret_cast<Word*>(copy.to + slice * copy.slice_stride)[word] =
        *reinterpret_cast<const Word*>(copy.from + copy.rows[rows[slice]] + copy.words[word]);
  });
}

// Calls body(Word{}, copy, the number of words).
template <class Body>
void with_copy(const RowCopy& task, const Body& body) {
  Alignment alignment;
  alignment.of_addresses({task.from, task.to}).of_lengths({task.slice_stride, task.bytes.sizes[0]});
  for (int d = 0; d < task.rows.rank; ++d) {
    alignment.of_lengths({task.rows.strides[d]});
  }
  for (int d = 1; d < task.bytes.rank; ++d) {
    alignment.of_lengths({task.bytes.strides[d]});
  }
  with_word(alignment, [&](auto word) {
    const Copy copy(task, sizeof(word));
    body(word, copy, task.count * copy.word_count.value());
  });
}

}  // namespace

template <>
void run(const ScatterRows& task, Gpu& gpu) {
  with_copy(task.copy, [&]<class Word>(Word, const Copy& copy, int64_t count) {
    launch_items(gpu, scatter_rows<Word>, count, copy, task.survey);
  });
}

template <>
void run(const GatherRows& task, Gpu& gpu) {
  with_copy(task.copy, [&]<class Word>(Word, const Copy& copy, int64_t count) {
    launch_items(gpu, gather_rows<Word>, count, copy, task.rows);
  });
}

}  // namespace torch_npu::kernels::cuda
