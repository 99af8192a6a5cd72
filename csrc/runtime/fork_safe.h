#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_npu {

// One process-wide mutex per `Tag`, held across fork() so that a child never inherits it locked by a thread that
// does not exist there. DataLoader workers would hang on it. Never hold two of these at once.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace torch_npu
