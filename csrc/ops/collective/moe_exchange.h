// Carries tokens to the ranks of their experts, and back.
//
// A token has a slot for each of the k experts that it chose, then one for each shared expert that has ranks of its
// own. A slot goes to a bucket, which is rank * experts_per_rank + that rank's number for the expert. A rank sends its
// slots in the order of their buckets, and holds the rows that it receives by expert, then by source rank.
#pragma once

#include <memory>
#include <string_view>

#include "ops/moe/rows.h"

namespace torch_npu::distributed {
class Group;
}

namespace torch_npu::ops::moe {

// Where the experts are. The first `shared_ranks` ranks hold shared experts, and the rest divide the routed ones.
struct Deployment {
  // These need no group, and read no values.
  void check() const;
  void check_choices(const Tensor& expert_ids, const OptionalTensor& mask) const;

  int64_t experts_per_rank() const { return experts / (ranks - shared_ranks); }
  int64_t experts_on(int64_t peer) const { return peer < shared_ranks ? 1 : experts_per_rank(); }
  int64_t shared_slots() const { return shared_ranks > 0 ? shared_experts : 0; }
  int64_t first_copy_expert() const { return experts + zero_experts; }
  int64_t first_constant_expert() const { return first_copy_expert() + copy_experts; }

  // The largest batch times the number of ranks, and the most rows that `peer` can receive.
  c10::SymInt global_tokens(const Tensor& expert_ids) const;
  c10::SymInt capacity(const Tensor& expert_ids, int64_t peer) const;

  const char* op;
  bool v2;
  std::string_view group;
  int64_t ranks;
  int64_t rank;
  int64_t experts;
  int64_t tp_ranks;
  int64_t tp_rank;
  int64_t shard_type;
  int64_t shared_experts;
  int64_t shared_ranks;
  int64_t global_bs;
  int64_t zero_experts = 0;
  int64_t copy_experts = 0;
  int64_t constant_experts = 0;
};

// Something that must be the same on every rank.
struct Setting {
  const char* name;
  int64_t value;
  bool is_dtype = false;
};

class Exchange {
 public:
  // Finds the group and validates the values of the choices, without communicating.
  Exchange(const Deployment& where, const Tensor& expert_ids, const OptionalTensor& mask);

  // [tokens, slots]: the expert of each slot, or -1 if it is masked. Shared experts count from -2 downwards.
  const Indices& experts() const { return experts_; }

  // The slots' rows among those that this rank sends, and gets back. Slots that go nowhere are dropped.
  Routes routes() const;

  // [tokens, k]: how many earlier slots chose the same expert. Combine's caller hands them back.
  Indices places() const;
  Routes routes(const char* name, const Tensor& places) const;

  // One of these two comes before any rows move. They communicate, and a disagreement raises on every rank.
  // `ends` is a caller's copy of held_ends(), for a tensor of `rows` rows.
  void announce(std::vector<Setting> settings);
  void recall(std::vector<Setting> settings, const Tensor& ends, int64_t rows);

  // [this rank's experts, ranks]: where the rows from each source end.
  Indices held_ends() const;

  // From rows in the order of routes() to the experts' [capacity, columns], whose unused rows are zero; and back.
  Tensor to_experts(Path path, const Tensor& rows) const;
  Tensor from_experts(const Tensor& rows) const;

 private:
  int64_t slots() const { return expert_ids_.size(1) + where_.shared_slots(); }
  int64_t capacity(int64_t peer) const { return where_.capacity(expert_ids_, peer).expect_int(); }
  int64_t bucket_of(int64_t expert) const;
  void agree(std::vector<Setting> settings) const;
  Indices gather(const Indices& own) const;
  Indices sent_to_each() const;
  Indices held_from_each() const;
  Indices rows_of_arrivals() const;
  Tensor swap(const Tensor& rows, const Indices& sends, const Indices& receives) const;

  Deployment where_;
  Tensor expert_ids_;
  std::shared_ptr<distributed::Group> group_;
  Indices experts_;
  Indices buckets_;  // [tokens, slots], or -1
  Indices places_;   // [tokens, slots]
  Indices sent_;     // [buckets]
  Indices held_;     // [this rank's experts, ranks]
};

}  // namespace torch_npu::ops::moe
