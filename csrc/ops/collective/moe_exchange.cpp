#include "ops/collective/moe_exchange.h"

#include <algorithm>
#include <numeric>

#include "distributed/group.h"

namespace torch_npu::ops::moe {
namespace {

using distributed::Communicator;

// Far more than any chip's groups have, and few enough that products of sizes cannot overflow.
constexpr int64_t kMaxRanks = 1 << 16;
constexpr size_t kMaxSettings = 16;
constexpr int64_t kMasked = -1;

int64_t total(c10::IntArrayRef counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

Indices starts_of(Indices counts) {
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), int64_t{0});
  return counts;
}

// [tokens, k], with 1 for a slot that takes part.
Indices read_mask(const char* op, const Tensor& expert_ids, const OptionalTensor& mask) {
  if (!mask) {
    return Indices(expert_ids.numel(), 1);
  }
  const bool of_tokens = mask->dim() == 1;
  Indices active = read_indices((of_tokens ? mask->unsqueeze(1) : *mask).to(at::kInt).expand_as(expert_ids));
  const auto late = std::ranges::is_sorted_until(active, std::greater());
  TORCH_CHECK(!of_tokens || late == active.end(), op,
              ": expected the active tokens of x_active_mask to come first, but token ",
              (late - active.begin()) / expert_ids.size(1), " follows an inactive one");
  return active;
}

}  // namespace

void Deployment::check() const {
  check_choice(op, "ep_world_size", ranks, 1, kMaxRanks);
  check_choice(op, "ep_rank_id", rank, 0, ranks - 1);
  check_choice(op, "tp_world_size", tp_ranks, 0, 2);
  TORCH_CHECK_NOT_IMPLEMENTED(tp_ranks < 2, op, ": tp_world_size=2, of Atlas A3, is not implemented");
  check_choice(op, "tp_rank_id", tp_rank, 0, 1);
  check_choice(op, "expert_shard_type", shard_type, 0, 1);
  check_choice(op, "shared_expert_rank_num", shared_ranks, 0, ranks - 1);
  check_count(op, "shared_expert_num", shared_experts);
  if (shared_ranks > 0) {
    TORCH_CHECK_NOT_IMPLEMENTED(shard_type == 0, op,
                                ": expert_shard_type=1, which puts shared experts last, is not implemented");
    check_choice(op, "shared_expert_num", shared_experts, 1, v2 ? shared_ranks : 1);
    TORCH_CHECK(shared_ranks % shared_experts == 0, op,
                ": expected shared_expert_num to divide shared_expert_rank_num, ", shared_ranks, ", but got ",
                shared_experts);
    TORCH_CHECK(v2 || ranks % shared_ranks == 0, op, ": expected shared_expert_rank_num to divide ep_world_size, ",
                ranks, ", but got ", shared_ranks);
  }
  check_choice(op, "moe_expert_num", experts, 1, kMaxExperts);
  TORCH_CHECK(experts % (ranks - shared_ranks) == 0, op, ": expected moe_expert_num to be a multiple of the ",
              ranks - shared_ranks, " ranks with routed experts, but got ", experts);
  check_choice(op, "zero_expert_num", zero_experts, 0, INT32_MAX - experts);
  check_choice(op, "copy_expert_num", copy_experts, 0, INT32_MAX - first_copy_expert());
  check_choice(op, "const_expert_num", constant_experts, 0, INT32_MAX - first_constant_expert());
  check_count(op, "global_bs", global_bs);
}

void Deployment::check_choices(const Tensor& expert_ids, const OptionalTensor& mask) const {
  check_rank(op, "expert_ids", expert_ids, 2);
  check_dtype(op, "expert_ids", expert_ids, at::kInt);
  check_indices(op, "expert_ids", expert_ids);
  TORCH_CHECK(expert_ids.sym_size(1) > 0, op, ": expected expert_ids to have a column, but got shape ",
              expert_ids.sym_sizes());
  TORCH_CHECK(global_bs == 0 || (global_bs % ranks == 0 && expert_ids.sym_size(0) <= global_bs / ranks), op,
              ": expected global_bs to be 0, or the largest batch times ep_world_size, but got ", global_bs, " for ",
              expert_ids.sym_size(0), " tokens and ", ranks, " ranks");
  check_count(op, "the number of tokens on all ranks", global_tokens(expert_ids));
  check_count(op, "the number of rows that a rank can receive", capacity(expert_ids, rank));
  if (mask) {
    check_dtype(op, "x_active_mask", *mask, at::kBool);
    check_rank(op, "x_active_mask", *mask, 1, 2);
    check_shape(op, "x_active_mask", *mask, expert_ids.sym_sizes().slice(0, mask->dim()));
  }
}

c10::SymInt Deployment::global_tokens(const Tensor& expert_ids) const {
  return global_bs == 0 ? expert_ids.sym_size(0) * ranks : c10::SymInt(global_bs);
}

c10::SymInt Deployment::capacity(const Tensor& expert_ids, int64_t peer) const {
  if (peer >= shared_ranks) {
    return global_tokens(expert_ids) * expert_ids.sym_size(1).min(experts_per_rank());
  }
  const int64_t replicas = shared_ranks / shared_experts;
  return global_tokens(expert_ids) / ranks * ((ranks + replicas - 1) / replicas);
}

Exchange::Exchange(const Deployment& where, const Tensor& expert_ids, const OptionalTensor& mask)
    : where_(where), expert_ids_(expert_ids), group_(distributed::Group::find(where.op, where.group)) {
  TORCH_CHECK(where.ranks == group_->size() && where.rank == group_->rank(), where.op,
              ": expected ep_world_size and ep_rank_id to be those of group_ep, ", group_->size(), " and ",
              group_->rank(), ", but got ", where.ranks, " and ", where.rank);
  const Indices ids = read_indices(expert_ids);
  const Indices active = read_mask(where.op, expert_ids, mask);
  const int64_t k = expert_ids.size(1);
  const int64_t end = where.first_constant_expert() + where.constant_experts;
  for (int64_t token = 0; token < expert_ids.size(0); ++token) {
    bool takes_part = false;
    for (int64_t slot = token * k; slot < (token + 1) * k; ++slot) {
      // Padding may hold any id.
      TORCH_CHECK(!active[slot] || (ids[slot] >= 0 && ids[slot] < end), where.op,
                  ": expected expert_ids to hold values from 0 to ", end - 1, ", but got ", ids[slot], " at position ",
                  slot);
      experts_.push_back(active[slot] ? ids[slot] : kMasked);
      takes_part = takes_part || active[slot];
    }
    for (int64_t shared = 0; shared < where.shared_slots(); ++shared) {
      experts_.push_back(takes_part ? -2 - shared : kMasked);
    }
  }
  sent_.resize(where.ranks * where.experts_per_rank());
  for (const int64_t expert : experts_) {
    const int64_t bucket = buckets_.emplace_back(bucket_of(expert));
    places_.push_back(bucket < 0 ? 0 : sent_[bucket]++);
  }
}

int64_t Exchange::bucket_of(int64_t expert) const {
  if (expert == kMasked || expert >= where_.experts) {
    return -1;
  }
  if (expert >= 0) {
    return where_.shared_ranks * where_.experts_per_rank() + expert;
  }
  // The ranks take turns among a shared expert's replicas.
  const int64_t replicas = where_.shared_ranks / where_.shared_experts;
  return ((-2 - expert) * replicas + where_.rank % replicas) * where_.experts_per_rank();
}

Routes Exchange::routes() const {
  const Indices starts = starts_of(sent_);
  Indices rows(buckets_.size());
  for (size_t slot = 0; slot < rows.size(); ++slot) {
    rows[slot] = buckets_[slot] < 0 ? -1 : starts[buckets_[slot]] + places_[slot];
  }
  return {expert_ids_.size(0), slots(), std::move(rows), total(sent_)};
}

Indices Exchange::places() const {
  Indices chosen;
  for (auto token = places_.begin(); token != places_.end(); token += slots()) {
    chosen.insert(chosen.end(), token, token + expert_ids_.size(1));
  }
  return chosen;
}

Routes Exchange::routes(const char* name, const Tensor& places) const {
  const Indices given = read_indices(places.narrow(0, 0, expert_ids_.numel()));
  const int64_t k = expert_ids_.size(1);
  Routes result = routes();
  for (int64_t at = 0; at < std::ssize(given); ++at) {
    const int64_t slot = at / k * slots() + at % k;
    if (const int64_t bucket = buckets_[slot]; bucket >= 0) {
      TORCH_CHECK(given[at] >= 0 && given[at] < sent_[bucket], where_.op, ": expected ", name, "[", at,
                  "] to be from 0 to ", sent_[bucket] - 1, ", as dispatch returns it for these expert_ids, but got ",
                  given[at]);
      result.rows[slot] += given[at] - places_[slot];
    }
  }
  return result;
}

// [ranks, the size of `own`]
Indices Exchange::gather(const Indices& own) const {
  const Tensor sent = index_tensor(own, expert_ids_);
  const Tensor all = sent.new_empty({where_.ranks, sent.numel()});
  group_->run_now(where_.op, [&](Communicator& peers) { peers.all_gather(where_.op, all.unbind(), sent); });
  return read_indices(all);
}

// This is done in every check mode: the sizes of the later messages follow from the settings, and the transport answers
// a mismatch with an abort. The size of this message is fixed.
void Exchange::agree(std::vector<Setting> settings) const {
  settings.insert(settings.end(), {{"moe_expert_num", where_.experts},
                                   {"shared_expert_rank_num", where_.shared_ranks},
                                   {"shared_expert_num", where_.shared_slots()},
                                   {"the number of columns of expert_ids", expert_ids_.size(1)},
                                   {"global_bs (if it is 0, the batch times ep_world_size)",
                                    where_.global_tokens(expert_ids_).expect_int()}});
  Indices own(kMaxSettings);
  for (size_t at = 0; at < settings.size(); ++at) {
    own.at(at) = settings[at].value;
  }
  const Indices all = gather(own);
  for (size_t at = 0; at < settings.size(); ++at) {
    const auto shown = [&](int64_t value) {
      const bool named =
          settings[at].is_dtype && value >= 0 && value < static_cast<int64_t>(at::ScalarType::NumOptions);
      return named ? c10::str(static_cast<at::ScalarType>(value)) : c10::str(value);
    };
    for (int64_t peer = 1; peer < where_.ranks; ++peer) {
      const int64_t value = all[peer * kMaxSettings + at];
      TORCH_CHECK(value == all[at], where_.op, ": expected ", settings[at].name,
                  " to be the same on every rank, but got ", shown(all[at]), " on rank 0 and ", shown(value),
                  " on rank ", peer);
    }
  }
}

void Exchange::announce(std::vector<Setting> settings) {
  settings.insert(settings.begin(), {"the call (0 for dispatch, 1 for combine)", 0});
  agree(std::move(settings));
  const Indices all = gather(sent_);
  const int64_t per_rank = where_.experts_per_rank();
  const auto sent = [&](int64_t from, int64_t to) {
    return c10::IntArrayRef(all).slice((from * where_.ranks + to) * per_rank, per_rank);
  };
  for (int64_t to = 0; to < where_.ranks; ++to) {
    int64_t rows = 0;
    for (int64_t from = 0; from < where_.ranks; ++from) {
      rows += total(sent(from, to));
    }
    TORCH_CHECK(rows <= capacity(to), where_.op, ": expected at most ", capacity(to), " rows for rank ", to,
                ", but got ", rows, ", since expert_ids repeats an expert within a token");
  }
  for (int64_t expert = 0; expert < where_.experts_on(where_.rank); ++expert) {
    for (int64_t from = 0; from < where_.ranks; ++from) {
      held_.push_back(sent(from, where_.rank)[expert]);
    }
  }
}

void Exchange::recall(std::vector<Setting> settings, const Tensor& ends, int64_t rows) {
  const int64_t ranks = where_.ranks;
  held_ = read_indices(where_.op, "ep_send_counts", ends.narrow(0, 0, where_.experts_on(where_.rank) * ranks), 0, rows);
  const auto fall = std::ranges::is_sorted_until(held_);
  TORCH_CHECK(fall == held_.end(), where_.op, ": expected ep_send_counts to hold running totals, but got ", *fall,
              " after ", fall[-1]);
  std::adjacent_difference(held_.begin(), held_.end(), held_.begin());

  settings.insert(settings.begin(), {"the call (0 for dispatch, 1 for combine)", 1});
  agree(std::move(settings));
  // Each rank's record is what it awaits from each bucket, then what it holds.
  const int64_t buckets = std::ssize(sent_);
  Indices own = sent_;
  own.resize(2 * buckets);
  std::ranges::copy(held_, own.begin() + buckets);
  const Indices all = gather(own);
  for (int64_t source = 0; source < ranks; ++source) {
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      const int64_t holder = bucket / where_.experts_per_rank();
      const int64_t expert = bucket % where_.experts_per_rank();
      const int64_t awaited = all[2 * source * buckets + bucket];
      const int64_t held = all[(2 * holder + 1) * buckets + expert * ranks + source];
      TORCH_CHECK(awaited == held, where_.op,
                  ": expected the expert_ids, x_active_mask and ep_send_counts of one dispatch, but rank ", source,
                  " awaits ", awaited, " rows from expert ", expert, " of rank ", holder, ", which has ", held,
                  " for it");
    }
  }
}

Indices Exchange::held_ends() const {
  Indices ends(held_.size());
  std::inclusive_scan(held_.begin(), held_.end(), ends.begin());
  return ends;
}

Indices Exchange::sent_to_each() const {
  Indices counts(where_.ranks);
  for (int64_t bucket = 0; bucket < std::ssize(sent_); ++bucket) {
    counts[bucket / where_.experts_per_rank()] += sent_[bucket];
  }
  return counts;
}

Indices Exchange::held_from_each() const {
  Indices counts(where_.ranks);
  for (int64_t at = 0; at < std::ssize(held_); ++at) {
    counts[at % where_.ranks] += held_[at];
  }
  return counts;
}

// Rows travel by source rank, then by expert.
Indices Exchange::rows_of_arrivals() const {
  const Indices starts = starts_of(held_);
  Indices rows;
  for (int64_t from = 0; from < where_.ranks; ++from) {
    for (int64_t at = from; at < std::ssize(held_); at += where_.ranks) {
      for (int64_t row = 0; row < held_[at]; ++row) {
        rows.push_back(starts[at] + row);
      }
    }
  }
  return rows;
}

Tensor Exchange::swap(const Tensor& rows, const Indices& sends, const Indices& receives) const {
  Tensor arrived = new_output(rows, {total(receives), rows.size(1)});
  group_->run_now(where_.op, [&](Communicator& peers) {
    peers.all_to_all(where_.op, arrived.split_with_sizes(receives), rows.split_with_sizes(sends));
  });
  return arrived;
}

Tensor Exchange::to_experts(Path path, const Tensor& rows) const {
  const Tensor arrived = swap(rows, sent_to_each(), held_from_each());
  return spread_rows(path, arrived, Routes(arrived.size(0), 1, rows_of_arrivals(), capacity(where_.rank)));
}

Tensor Exchange::from_experts(const Tensor& rows) const {
  return swap(rows.index_select(0, index_tensor(rows_of_arrivals(), rows)), held_from_each(), sent_to_each());
}

}  // namespace torch_npu::ops::moe
