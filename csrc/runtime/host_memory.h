// How much memory the host has left. Linux grants more than that, and kills the process when it is touched.
#pragma once

#include <cstddef>
#include <string>

namespace torch_npu {

size_t installed_host_memory();  // swap included

// Free and reclaimable memory within every control group of this process, and free swap.
// Tests give a `root` that holds their own proc and sys folders.
size_t available_host_memory(const std::string& root = "");

// Books `bytes` that are about to be mapped, unless the host could not supply them and all that is booked already.
bool try_claim_host_memory(size_t bytes);
void release_host_memory(size_t bytes);

}  // namespace torch_npu
