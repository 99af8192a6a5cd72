// What the products that are fused with a collective share.
#pragma once

#include "distributed/group.h"
#include "ops/common.h"

namespace torch_npu::ops::fused_product {

using distributed::Communicator;
using OptionalText = std::optional<std::string_view>;

// Far above any chip's limit, and low enough that sizes times it do not overflow.
constexpr int64_t kMostRanks = 1 << 16;

// The mode chooses which of the chip's cores drive the transfer, and leaves the result alone.
inline void check_comm_mode(const char* op, OptionalText mode) {
  TORCH_CHECK(!mode || mode == "ai_cpu" || mode == "aiv" || mode == "ccu", op,
              ": expected comm_mode to be 'ai_cpu', 'aiv' or 'ccu', but got '", mode.value_or(""), "'");
}

// `name` is the argument that states the group's size.
inline std::shared_ptr<distributed::Group> find_group(const char* op, std::string_view hcom, const char* name,
                                                      int64_t size) {
  auto group = distributed::Group::find(op, hcom);
  TORCH_CHECK(size == group->size(), op, ": expected ", name, " to be ", group->size(), ", the size of group '", hcom,
              "', but got ", size);
  return group;
}

}  // namespace torch_npu::ops::fused_product
