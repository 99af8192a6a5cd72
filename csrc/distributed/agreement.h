// Makes sure that all ranks are in the same call before any of its data moves.
#pragma once

#include "distributed/transport.h"

namespace torch_npu::distributed {

// What one rank is about to do.
struct Intent {
  std::string call;            // the same on all ranks, dtype included
  std::string detail;          // only for the message
  std::vector<int64_t> sends;  // elements, for each peer
  std::vector<int64_t> expects;
};

// A collective itself. It raises the same error, which names the ranks, on all of them, and leaves the group usable.
void agree(Transport& transport, const Intent& intent);

}  // namespace torch_npu::distributed
