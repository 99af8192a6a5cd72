// Copies sequences out of a paged KV cache, one after another, into the first tokens of `key` and `value`.
// Sequence i starts at the block of block_tables[i] that holds token seq_offset[i]. Cumulative lengths have one more
// element than there are sequences, and say where in the results each one starts.
#include "ops/cache/pages.h"

namespace torch_npu::ops::cache::this_file {
namespace {

constexpr const char* kOp = "npu_gather_pa_kv_cache";

struct Sequences {
  void check() const {
    const auto check_tensor = [](const char* name, const Tensor& tensor, int64_t rank) {
      check_indices(kOp, name, tensor);
      check_rank(kOp, name, tensor, rank);
    };
    check_tensor("block_tables", block_tables, 2);
    check_tensor("seq_lens", lengths, 1);
    const c10::SymInt count = lengths.sym_size(0) - (cumulative ? 1 : 0);
    TORCH_CHECK(count >= 0 && count <= block_tables.sym_size(0), kOp, ": expected seq_lens to describe at most ",
                block_tables.sym_size(0), " sequences, one for each block table, but got ", count);
    if (offsets.defined()) {
      check_tensor("seq_offset", offsets, 1);
      TORCH_CHECK(offsets.sym_size(0) >= count, kOp, ": expected seq_offset to have ", count, " elements, but got ",
                  offsets.sym_size(0));
    }
  }

  // The first token of the results that is written, and the slots of that and the following ones.
  std::pair<int64_t, Indices> slots(const Table& table, int64_t capacity) const {
    const Indices blocks = read_indices(block_tables);
    const Indices given = read_indices(lengths);
    const Indices starts = offsets.defined() ? read_indices(offsets) : Indices(given.size(), 0);
    const int64_t block_size = table.tensor.size(1);
    const int64_t width = block_tables.size(1);
    const int64_t first = cumulative ? given[0] : 0;
    check_index(kOp, "seq_lens", first, 0, capacity);

    Indices found;
    for (int64_t i = 0; i < lengths.numel() - (cumulative ? 1 : 0); ++i) {
      const int64_t filled = first + static_cast<int64_t>(found.size());
      const int64_t base = cumulative ? filled : 0;
      const int64_t entry = given[cumulative ? i + 1 : i];
      check_index(kOp, "seq_lens", entry, base, base + std::min(capacity - filled, width * block_size));
      const int64_t length = entry - base;
      if (length == 0) {
        continue;
      }
      const int64_t needed = (length + block_size - 1) / block_size;
      check_index(kOp, "seq_offset", starts[i], 0, (width - needed + 1) * block_size - 1);
      for (int64_t j = 0; j < needed; ++j) {
        const int64_t block = blocks[i * width + starts[i] / block_size + j];
        check_index(kOp, "block_tables", block, 0, table.tensor.size(0) - 1);
        for (int64_t position = 0; position < std::min(block_size, length - j * block_size); ++position) {
          found.push_back(block * block_size + position);
        }
      }
    }
    return {first, std::move(found)};
  }

  Tensor block_tables;
  Tensor lengths;
  Tensor offsets;  // may be undefined
  bool cumulative;
};

template <class Rows>
void gather(const Tensor& key_cache, const Tensor& value_cache, const Tensor& block_tables, const Tensor& seq_lens,
            const Tensor& key, const Tensor& value, const OptionalTensor& seq_offset, bool is_seq_lens_cumsum) {
  const Side keys = key_side(key, key_cache);
  const Side values = value_side(value, value_cache);
  const Order order = order_by_shape(keys, values);
  for (const Side& side : {keys, values}) {
    check_side(kOp, side, order);
    check_writable(kOp, side.name, side.tokens);
  }
  check_same_pages(kOp, key_cache, value_cache, order);
  const Sequences sequences{block_tables, seq_lens, seq_offset.value_or(Tensor()), is_seq_lens_cumsum};
  sequences.check();
  if constexpr (kMoves<Rows>) {
    // Tokens without elements take no memory, so nothing bounds the number of slots that would be listed.
    if (key.size(0) > 0 && key.numel() == 0 && value.numel() == 0) {
      return;
    }
    const auto [first, slots] = sequences.slots(slots_of(key_cache, order), std::min(key.size(0), value.size(0)));
    for (const Side& side : {keys, values}) {
      Rows::read(slots_of(side.cache, order), slots, side.tokens.narrow(0, first, static_cast<int64_t>(slots.size())));
    }
  }
}

template <class Rows>
std::tuple<Tensor, Tensor> functional(const Tensor& key_cache, const Tensor& value_cache, const Tensor& block_tables,
                                      const Tensor& seq_lens, const Tensor& key, const Tensor& value,
                                      const OptionalTensor& seq_offset, bool is_seq_lens_cumsum) {
  const Tensor keys = key.clone(at::MemoryFormat::Contiguous);
  const Tensor values = value.clone(at::MemoryFormat::Contiguous);
  gather<Rows>(key_cache, value_cache, block_tables, seq_lens, keys, values, seq_offset, is_seq_lens_cumsum);
  return {keys, values};
}

const bool registered =
    define<gather<NoRows>, gather<PlainRows>, gather<CopiedRows>>(
        "npu::npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, "
        "Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> ()") &&
    define<functional<NoRows>, functional<PlainRows>, functional<CopiedRows>>(
        "npu::npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
        "Tensor seq_lens, Tensor key, Tensor value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) "
        "-> (Tensor, Tensor)");

}  // namespace
}  // namespace torch_npu::ops::cache::this_file
