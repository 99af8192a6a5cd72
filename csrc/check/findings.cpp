#include "check/findings.h"

#include <torch/csrc/autograd/function.h>

#include <map>
#include <set>

#include "check/assumptions.h"
#include "runtime/chip.h"
#include "runtime/fork_safe.h"
#include "runtime/settings.h"

namespace torch_npu::check {
namespace {

constexpr int kUnread = -1;
std::atomic<int> current_mode{kUnread};
Interpreter python;

struct Log {
  std::vector<Finding> findings;
  std::map<std::tuple<std::string, int, std::string, std::string>, size_t> by_line;  // file, line, rule, operator
  // Spares a call in a loop the interpreter and the message.
  std::map<std::tuple<const void*, int, const Rule*, const std::string*>, size_t> by_site;
  std::set<std::tuple<std::string, int, std::string>> warned;
  std::vector<std::string> allowed;
  Site backward_call;
};

// Never destroyed: operators may still run while the process exits.
Log& shared_log() {
  static auto* const instance = new Log();
  return *instance;
}

std::mutex& log_mutex() { return fork_safe_mutex<Log>(); }

std::string compose(const Rule& rule, const std::string& op, const Details& details) {
  if (rule.kind == Kind::kAssumed) {
    return c10::str("The dry run has no data for ", op, ", and ", details.problem, ". ", rule.remedy);
  }
  const char* verb = rule.kind == Kind::kRefused ? " would refuse "
                     : rule.kind == Kind::kRace  ? " would race in "
                     : rule.kind == Kind::kSlow  ? " would be slow in "
                                                 : " does something else in ";
  const auto node = torch::autograd::get_current_node();
  return c10::str(chip().name, verb, op, node != nullptr ? " (called by " + node->name() + ")" : "",
                  details.argument.empty() ? "" : ", argument '" + details.argument + "'", ": ", details.problem, ". ",
                  rule.remedy);
}

bool is_allowed(const Log& log, const Rule& rule, const std::string& op) {
  return std::ranges::any_of(log.allowed, [&](const std::string& name) {
    return name == rule.id || name == kind_name(rule.kind) || name == op;
  });
}

Rule assumption_rule(const char* id, const char* remedy) {
  return built_in_rule(Kind::kAssumed, "The meta engine's policy, in docs/dry-runs.md", id, remedy);
}

}  // namespace

void set_interpreter(const Interpreter& interpreter) { python = interpreter; }

Site current_site() {
  if (const Site site = python.site(/*only_users=*/true); site.code != nullptr) {
    return site;
  }
  if (!is_in_backward()) {
    return python.site(/*only_users=*/false);
  }
  const std::scoped_lock lock(log_mutex());
  return shared_log().backward_call;
}

Place place_of(Site site) { return site.code != nullptr ? python.place(site) : Place{"<no Python code>", 0}; }

bool is_in_backward() { return torch::autograd::get_current_node() != nullptr; }

void note_backward_call() {
  if (const Site site = current_site(); site.code != nullptr) {
    const std::scoped_lock lock(log_mutex());
    shared_log().backward_call = site;
  }
}

Mode parse_mode(const std::string& setting, const std::string& text) {
  const std::string folded = fold_setting(text);
  TORCH_CHECK_VALUE(folded == "warn" || folded == "error" || folded == "off", setting,
                    ": expected warn, error or off, but got '", text, "'");
  return folded == "warn" ? Mode::kWarn : folded == "error" ? Mode::kError : Mode::kOff;
}

Mode mode() {
  if (current_mode.load(std::memory_order_relaxed) == kUnread) {
    exchange_mode(parse_mode("TORCH_NPU_CHECK", read_setting("TORCH_NPU_CHECK").value_or("warn")));
  }
  return static_cast<Mode>(current_mode.load(std::memory_order_relaxed));
}

std::optional<Mode> exchange_mode(Mode mode) {
  const int previous = current_mode.exchange(static_cast<int>(mode));
  return previous == kUnread ? std::nullopt : std::optional(static_cast<Mode>(previous));
}

std::vector<std::string> exchange_allowed(std::vector<std::string> names) {
  const std::scoped_lock lock(log_mutex());
  return std::exchange(shared_log().allowed, std::move(names));
}

std::optional<std::string> report(const Rule& rule, const std::string& op, Site site,
                                  c10::function_ref<Details()> describe) {
  Log& log = shared_log();
  const bool raises = mode() == Mode::kError && (rule.kind == Kind::kRefused || rule.kind == Kind::kRace);
  const std::tuple site_key(site.code, site.offset, &rule, &op);
  std::unique_lock lock(log_mutex());
  if (is_allowed(log, rule, op)) {
    return std::nullopt;
  }
  if (const auto known = log.by_site.find(site_key); known != log.by_site.end() && !raises) {
    ++log.findings[known->second].count;
    return std::nullopt;
  }
  lock.unlock();

  const Place place = place_of(site);
  const Details details = describe();
  const std::string message = compose(rule, op, details);
  std::string text = c10::str(message, " [", rule.id, " at ", place.text(), "]");
  const std::tuple line_key(place.file, place.line, rule.id);

  lock.lock();
  const auto [entry, is_new] = log.by_line.try_emplace(std::tuple_cat(line_key, std::tuple(op)), log.findings.size());
  if (is_new) {
    log.findings.push_back({&rule, op, place, details, message, 0});
  }
  ++log.findings[entry->second].count;
  if (raises) {
    return text;
  }
  if (log.warned.contains(line_key)) {
    log.by_site.emplace(site_key, entry->second);
    return std::nullopt;
  }
  lock.unlock();

  python.warn(text, place);  // a filter may make it raise, and then it does so every time
  lock.lock();
  log.warned.insert(line_key);
  return std::nullopt;
}

std::span<const Rule> assumption_rules() {
  static const auto* const rules = new std::array{
      assumption_rule("assumed-value", "It is not a result, and a real run may take another path from here."),
      assumption_rule("assumed-shape", "A real run may need another amount of memory from here."),
      assumption_rule("assumed-output", "Run on an engine that computes to get it."),
  };
  return *rules;
}

void assume(Assumption kind, const std::string& op, c10::function_ref<std::string()> what) {
  report(assumption_rules()[static_cast<size_t>(kind)], op, current_site(), [&] { return Details{"", what(), {}}; });
}

std::vector<Finding> findings() {
  const std::scoped_lock lock(log_mutex());
  return shared_log().findings;
}

void clear_findings() {
  const std::scoped_lock lock(log_mutex());
  Log& log = shared_log();
  log.findings.clear();
  log.by_line.clear();
  log.by_site.clear();
  log.warned.clear();
}

}  // namespace torch_npu::check
