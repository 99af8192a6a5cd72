#include "distributed/lane.h"

#include <c10/util/thread_name.h>

#include <algorithm>

#include "runtime/engine.h"
#include "runtime/stream.h"

namespace torch_npu::distributed {

void Job::assign(c10::Stream stream, c10::Stream caller) {
  stream_id_ = stream.id();
  start_.record(caller);
  for (const c10::Storage& storage : storages_) {
    engine().allocator().hold(storage.data_ptr(), stream);
  }
}

void Job::run() {
  std::exception_ptr error;
  try {
    const auto work = std::exchange(work_, nullptr);
    const c10::Stream stream = find_stream(index_, stream_id_);
    const c10::StreamGuard on_its_stream(stream);
    start_.block(stream);
    work();
    end_.record(stream);
  } catch (...) {
    error = std::current_exception();
  }
  std::vector<c10::Storage> used;
  std::unique_lock lock(mutex_);
  used.swap(storages_);
  lock.unlock();
  used.clear();  // before anyone can see the job done, so that memory is freed at the same point in every run

  lock.lock();
  done_ = true;
  error_ = error;
  const auto callbacks = std::move(callbacks_);
  lock.unlock();
  changed_.notify_all();
  // A failed job stays pending until someone has been told.
  if (!error) {
    remove_pending(this);
  }
  for (const auto& callback : callbacks) {
    callback();
  }
}

bool Job::is_done() const {
  const std::scoped_lock lock(mutex_);
  return done_;
}

std::exception_ptr Job::error() const {
  const std::scoped_lock lock(mutex_);
  if (error_) {
    remove_pending(this);
  }
  return error_;
}

bool Job::wait_for(std::chrono::milliseconds timeout) {
  if (!is_done()) {
    without_interpreter_lock([&] {
      std::unique_lock lock(mutex_);
      const auto done = [&] { return done_; };
      timeout.count() > 0 ? void(changed_.wait_for(lock, timeout, done)) : changed_.wait(lock, done);
    });
  }
  const bool done = is_done();
  if (const std::exception_ptr failure = error()) {
    std::rethrow_exception(failure);
  }
  return done;
}

void Job::when_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback();
}

bool Job::uses(const c10::StorageImpl& storage) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(storages_,
                             [&](const c10::Storage& own) { return own.unsafeGetStorageImpl() == &storage; });
}

void Job::finish() { wait_for(std::chrono::milliseconds(0)); }

void Lane::Queue::run(std::unique_lock<std::mutex>& lock, std::shared_ptr<Job> job) {
  busy = true;
  lock.unlock();
  job->run();
  job.reset();
  lock.lock();
  busy = false;
  changed.notify_all();
}

void Lane::Queue::serve() {
  c10::setThreadName("pt_hccl");
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return !busy && (closing || !jobs.empty()); });
    if (jobs.empty()) {
      return;
    }
    std::shared_ptr<Job> job = std::move(jobs.front());
    jobs.pop_front();
    run(lock, std::move(job));
  }
}

void Lane::submit(const std::shared_ptr<Job>& job, bool caller_waits) {
  std::unique_lock lock(queue_->mutex);
  if (caller_waits && !queue_->busy && queue_->jobs.empty()) {
    queue_->run(lock, job);
    return;
  }
  add_pending(job);
  queue_->jobs.push_back(job);
  if (!thread_.joinable()) {
    thread_ = std::thread([queue = queue_] { queue->serve(); });
  }
  queue_->changed.notify_all();
}

void Lane::drain() {
  without_interpreter_lock([&] {
    std::unique_lock lock(queue_->mutex);
    queue_->changed.wait(lock, [&] { return !queue_->busy && queue_->jobs.empty(); });
  });
}

Lane::~Lane() {
  if (!thread_.joinable()) {
    return;
  }
  bool idle = false;
  // A forked child has the thread's handle, but no thread.
  if (engine_state() != EngineState::kForked) {
    const std::scoped_lock lock(queue_->mutex);
    idle = !queue_->busy && queue_->jobs.empty();
    queue_->closing = true;
    queue_->changed.notify_all();
  }
  idle ? thread_.join() : thread_.detach();
}

}  // namespace torch_npu::distributed
