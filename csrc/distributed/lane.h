// A thread that runs communication in order, as one of HCCL's streams would.
#pragma once

#include <c10/core/Storage.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/pending.h"
#include "runtime/queues.h"

namespace torch_npu::distributed {

// With an engine that has queues, a job is done once its work is in one, and `end` tells when that work is.
class Job final : public PendingWork {
 public:
  Job(c10::DeviceIndex index, std::vector<c10::Storage> storages, std::function<void()> work)
      : index_(index), storages_(std::move(storages)), work_(std::move(work)) {}

  // Before it is submitted: makes `stream` the job's, where it follows the work that `caller` has by now.
  void assign(c10::Stream stream, c10::Stream caller);

  // Keeps any error for those who wait.
  void run();

  bool is_done() const;
  std::exception_ptr error() const;
  const QueueEvent& end() const { return end_; }  // once it is done

  // False if the time ran out; zero stands for no limit. Raises the job's error.
  bool wait_for(std::chrono::milliseconds timeout);

  // Called at once if the job is done, and else on its thread.
  void when_done(std::function<void()> callback);

  c10::DeviceIndex device() const override { return index_; }
  bool uses(const c10::StorageImpl& storage) const override;
  void finish() override;

 private:
  c10::DeviceIndex index_;
  std::vector<c10::Storage> storages_;
  std::function<void()> work_;
  c10::StreamId stream_id_ = 0;
  QueueEvent start_;
  QueueEvent end_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool done_ = false;
  std::exception_ptr error_;
  std::vector<std::function<void()>> callbacks_;
};

class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  // Leaves any jobs to run on. A rank that is dying of an exception must not wait for peers that are waiting for it.
  ~Lane();

  void drain();

  // If the caller is going to wait anyway and nothing is ahead of the job, it runs at once on the caller's thread.
  void submit(const std::shared_ptr<Job>& job, bool caller_waits);

 private:
  // Shared with the thread, which may outlive the lane.
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::shared_ptr<Job>> jobs;
    bool busy = false;
    bool closing = false;

    void serve();
    void run(std::unique_lock<std::mutex>& lock, std::shared_ptr<Job> job);
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace torch_npu::distributed
