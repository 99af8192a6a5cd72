#include "bridge/observer.h"

#include <atomic>

#include "runtime/fork_safe.h"

namespace torch_npu {
namespace {

// The list is replaced, never edited, so a call in flight keeps the observers that it started with.
std::shared_ptr<const Observers>& registered() {
  static auto* const observers = new std::shared_ptr<const Observers>(std::make_shared<Observers>());
  return *observers;
}

Observers& lasting() {
  static auto* const observers = new Observers();
  return *observers;
}

std::atomic<bool> any_passing{false};

template <class Edit>
void edit_observers(const Edit& edit) {
  const std::scoped_lock lock(fork_safe_mutex<Observer>());
  auto edited = std::make_shared<Observers>(*registered());
  edit(*edited);
  any_passing = edited->size() > lasting().size();
  registered() = std::move(edited);
}

}  // namespace

void add_lasting_observer(std::shared_ptr<Observer> observer) {
  lasting().push_back(observer);
  add_observer(std::move(observer));
}

void add_observer(std::shared_ptr<Observer> observer) {
  edit_observers([&](Observers& all) { all.push_back(std::move(observer)); });
}

void remove_observer(const Observer* observer) {
  edit_observers([&](Observers& all) { std::erase_if(all, [&](const auto& each) { return each.get() == observer; }); });
}

std::shared_ptr<const Observers> current_observers() {
  if (!any_passing.load(std::memory_order_acquire)) {
    return {std::shared_ptr<void>(), &lasting()};  // it owns nothing, so it counts nothing
  }
  const std::scoped_lock lock(fork_safe_mutex<Observer>());
  return registered();
}

}  // namespace torch_npu
