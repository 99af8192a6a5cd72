// The rules of docs/rules.md as they are written, before they meet an operator.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace torch_npu::check {

enum class Kind : int8_t { kRefused, kRace, kSlow, kDiffers, kAssumed, kEnforced, kUnchecked, kWhole, kWaits };
std::string_view kind_name(Kind kind);

// A name for an expression. Each links to the one before it in its file, so a definition sees only earlier ones.
struct Let {
  std::string name;
  std::string expression;
  const Let* previous;
};

struct Rule {
  using Words = std::vector<std::string>;

  std::string id;
  Kind kind = Kind::kRefused;
  Words chips = {"910B", "910_93"};
  Words operators;  // with their namespaces
  Words exceptions;
  Words arguments;

  Words dtypes;
  int64_t rank_above = -1;
  bool private_format = false;
  bool on_host = false;

  std::string when;
  std::string require;
  std::string problem;
  std::string remedy;
  std::string source;
  const Let* lets = nullptr;

  bool has_trigger() const { return !dtypes.empty() || rank_above >= 0 || private_format || on_host; }
};

// A rule that the runtime reports by itself, on every chip.
Rule built_in_rule(Kind kind, const char* source, const char* id, const char* remedy);

enum class Match : int8_t { kNone, kWildcard, kName };
Match match(const Rule& rule, std::string_view name, std::string_view overload);

// Whether `pattern`, one of a rule's operators, covers the overload.
bool covers(std::string_view pattern, std::string_view name, std::string_view overload);

// Appends a file's rules. Throws std::invalid_argument with the line at fault.
void parse_rules(const std::string& file, std::string_view text, std::deque<Rule>& rules, std::deque<Let>& lets);

}  // namespace torch_npu::check
