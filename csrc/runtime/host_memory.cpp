#include "runtime/host_memory.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <optional>
#include <sstream>

namespace torch_npu {
namespace {

constexpr size_t kKiB = 1024;

// Left for the rest of the process, which has to live to report the error.
constexpr size_t kMargin = size_t{32} << 20;

// Asking the kernel takes as long as filling a huge page, so one answer serves for up to this much growth.
constexpr size_t kMaxUnchecked = size_t{256} << 20;

std::atomic<size_t> claimed{0};
std::atomic<size_t> checked_up_to{0};

// The number after `key` on the first line that starts with it.
std::optional<size_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (size_t number = 0; line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* statistics_prefix;
};

constexpr GroupFiles kVersion1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"};
constexpr GroupFiles kVersion2{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};

// Lowers `room` to what the group at `path` and its ancestors allow. A container may see only the last of them.
size_t room_in_groups(const std::string& root, const GroupFiles& files, std::string path, size_t room) {
  const std::string mount = root + files.mount;
  const std::string prefix = files.statistics_prefix;
  while (true) {
    const std::string folder = mount + path;
    if (const auto limit = read_number(folder + files.limit)) {
      const std::string statistics = folder + "/memory.stat";
      const size_t cache = read_number(statistics, prefix + "inactive_file ").value_or(0) +
                           read_number(statistics, prefix + "active_file ").value_or(0);
      const size_t usage = std::max(read_number(folder + files.usage).value_or(0), cache) - cache;
      room = std::min(room, std::max(*limit, usage) - usage);
    }
    const size_t slash = path.rfind('/');
    if (slash == std::string::npos) {
      return room;
    }
    path.resize(slash);
  }
}

size_t private_memory_in_use() {
  const std::string status = "/proc/self/status";
  const auto resident = read_number(status, "RssAnon:");
  return kKiB *
         (resident.value_or(read_number(status, "VmRSS:").value_or(0)) + read_number(status, "VmSwap:").value_or(0));
}

}  // namespace

size_t installed_host_memory() {
  struct sysinfo info{};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

size_t available_host_memory(const std::string& root) {
  const std::string meminfo = root + "/proc/meminfo";
  size_t room = kKiB * read_number(meminfo, "MemAvailable:").value_or(installed_host_memory() / kKiB);
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is id:controllers:path, and version 2 names no controller.
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      room = room_in_groups(root, controllers.empty() ? kVersion2 : kVersion1, path, room);
    }
  }
  return room + kKiB * read_number(meminfo, "SwapFree:").value_or(0);
}

bool try_claim_host_memory(size_t bytes) {
  const size_t before = claimed.fetch_add(bytes);
  const size_t total = before + bytes;
  if (total <= checked_up_to) {
    return true;
  }
  // Earlier claims that have been touched are already missing from what is available. The others are still to come.
  const size_t limit = available_host_memory() + std::min(before, private_memory_in_use());
  if (total + kMargin > limit) {
    claimed -= bytes;
    return false;
  }
  checked_up_to = total + std::min((limit - total - kMargin) / 2, kMaxUnchecked);
  return true;
}

void release_host_memory(size_t bytes) {
  const size_t total = claimed -= bytes;
  checked_up_to = std::min(checked_up_to.load(), total + kMaxUnchecked);
}

}  // namespace torch_npu
