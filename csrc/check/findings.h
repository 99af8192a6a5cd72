// The checker's mode, and what it has found.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "check/rule.h"

namespace torch_npu::check {

// A point in the user's program, cheap to take. Null where no Python code is running.
struct Site {
  const void* code = nullptr;
  int offset = 0;

  bool operator==(const Site&) const = default;
};

struct Place {
  std::string file;
  int line = 0;

  std::string text() const { return file + ":" + std::to_string(line); }
};

// The bindings provide these. Each may wait for the interpreter's lock, so no lock of ours may be held.
struct Interpreter {
  Site (*site)(bool only_users);  // of the user's code if any is running, else of a library's unless `only_users`
  Place (*place)(Site site);
  void (*warn)(const std::string& text, const Place& place);
};

void set_interpreter(const Interpreter& interpreter);
Site current_site();
Place place_of(Site site);

// Backward runs on a thread with no stack of the user's, so its findings go to the line that started it.
void note_backward_call();
bool is_in_backward();

enum class Mode : int8_t { kOff, kWarn, kError };

Mode parse_mode(const std::string& setting, const std::string& text);

// That of TORCH_NPU_CHECK until one is set.
Mode mode();
std::optional<Mode> exchange_mode(Mode mode);

// Rule ids, kinds and operators whose findings are dropped.
std::vector<std::string> exchange_allowed(std::vector<std::string> names);

struct Details {
  std::string argument;
  std::string problem;
  std::optional<Place> other;  // of the earlier access in a race
};

struct Finding {
  const Rule* rule;
  std::string op;
  Place place;
  Details details;  // of the first call
  std::string message;
  int64_t count;
};

// Records a finding and warns of it, or returns the error to raise. `op` lives for ever.
std::optional<std::string> report(const Rule& rule, const std::string& op, Site site,
                                  c10::function_ref<Details()> describe);

std::vector<Finding> findings();
void clear_findings();

}  // namespace torch_npu::check
