#include "check/rule.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

namespace torch_npu::check {
namespace {

constexpr std::array<std::string_view, 9> kKindNames = {"refused",  "race",      "slow",  "differs", "assumed",
                                                        "enforced", "unchecked", "whole", "waits"};

void require(bool condition, std::string_view expected, std::string_view got) {
  if (!condition) {
    throw std::invalid_argument("expected " + std::string(expected) + ", but got '" + std::string(got) + "'");
  }
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r") + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

Rule::Words words(std::string_view text) {
  Rule::Words found;
  for (const std::string_view word : split(text, ' ')) {
    if (!word.empty()) {
      found.emplace_back(word);
    }
  }
  return found;
}

Rule::Words operator_names(std::string_view text) {
  Rule::Words names = words(text);
  for (std::string& name : names) {
    name.insert(0, name.find("::") == std::string::npos ? "aten::" : "");
  }
  return names;
}

void set_field(Rule& rule, std::string_view field, std::string_view value) {
  constexpr auto kTexts = std::to_array<std::pair<std::string_view, std::string Rule::*>>({
      {"when", &Rule::when},
      {"require", &Rule::require},
      {"problem", &Rule::problem},
      {"remedy", &Rule::remedy},
      {"source", &Rule::source},
  });
  if (field == "kind") {
    const auto* name = std::ranges::find(kKindNames, value);
    require(name != kKindNames.end() && *name != kind_name(Kind::kAssumed), "a kind of rule", value);
    rule.kind = static_cast<Kind>(name - kKindNames.begin());
  } else if (field == "chips") {
    rule.chips = words(value);
    for (const std::string& chip : rule.chips) {
      require(chip == "910B" || chip == "910_93" || chip == "310P", "910B, 910_93 or 310P", chip);
    }
  } else if (field == "operators" || field == "except") {
    (field == "except" ? rule.exceptions : rule.operators) = operator_names(value);
  } else if (field == "argument" || field == "dtypes") {
    (field == "dtypes" ? rule.dtypes : rule.arguments) = words(value);
  } else if (field == "rank above") {
    rule.rank_above = value.empty() ? -1 : std::stoi(std::string(value));
  } else if (field == "format") {
    require(value.empty() || value == "private", "private", value);
    rule.private_format = !value.empty();
  } else if (field == "device") {
    require(value.empty() || value == "cpu", "cpu", value);
    rule.on_host = !value.empty();
  } else {
    const auto* text = std::ranges::find(kTexts, field, [](const auto& entry) { return entry.first; });
    require(text != kTexts.end(), "a field of a rule", field);
    rule.*text->second = value;
  }
}

class FileParser {
 public:
  FileParser(std::deque<Rule>& rules, std::deque<Let>& lets) : rules_(rules), lets_(lets) {}

  // `line` has its continuations joined to it.
  void read(std::string_view line) {
    if (line.starts_with('[')) {
      require(line.ends_with(']'), "a heading", line);
      finish();
      heading_ = line.substr(1, line.size() - 2);
      entry_ = heading_ == "defaults" ? Rule() : defaults_;
      entry_.id = heading_;
      entry_.lets = latest_;
    } else if (line.starts_with('|')) {
      read_row(line.substr(1));
    } else {
      const size_t colon = line.find(':');
      require(colon != std::string_view::npos && !heading_.empty(), "a heading, or a field under one", line);
      read_field(trim(line.substr(0, colon)), trim(line.substr(colon + 1)));
    }
  }

  void finish() {
    if (heading_ == "defaults") {
      defaults_ = entry_;
    } else if (!heading_.empty() && heading_ != "let" && columns_.empty()) {
      rules_.push_back(entry_);
    }
    columns_.clear();
  }

 private:
  void read_field(std::string_view field, std::string_view value) {
    if (heading_ == "let") {
      latest_ = &lets_.emplace_back(Let{std::string(field), std::string(value), latest_});
    } else if (field == "columns") {
      columns_ = value;
    } else {
      set_field(entry_, field, value);
    }
  }

  void read_row(std::string_view row) {
    const std::vector<std::string_view> fields = split(columns_, '|');
    const std::vector<std::string_view> cells = split(row, '|');
    require(!columns_.empty() && cells.size() == fields.size(), "a cell for each column", row);
    Rule& rule = rules_.emplace_back(entry_);
    for (size_t i = 0; i < cells.size(); ++i) {
      if (!trim(cells[i]).empty()) {
        set_field(rule, trim(fields[i]), trim(cells[i]));
      }
    }
  }

  std::deque<Rule>& rules_;
  std::deque<Let>& lets_;
  const Let* latest_ = nullptr;
  std::string heading_;
  std::string columns_;
  Rule defaults_;
  Rule entry_;
};

}  // namespace

std::string_view kind_name(Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

Rule built_in_rule(Kind kind, const char* source, const char* id, const char* remedy) {
  Rule rule;
  rule.id = id;
  rule.kind = kind;
  rule.chips.emplace_back("310P");
  rule.remedy = remedy;
  rule.source = source;
  return rule;
}

bool covers(std::string_view pattern, std::string_view name, std::string_view overload) {
  if (pattern == "other::*") {
    constexpr std::array kKnown = {"aten::", "npu::", "atb::", "hccl::", "_npu_aten::", "_npu_fused::"};
    return std::ranges::none_of(kKnown, [&](const char* space) { return name.starts_with(space); });
  }
  if (pattern.ends_with("::*")) {
    return name.starts_with(pattern.substr(0, pattern.size() - 1));
  }
  if (!pattern.starts_with(name)) {
    return false;
  }
  const std::string_view rest = pattern.substr(name.size());
  return rest.empty() || (rest[0] == '.' && rest.substr(1) == (overload.empty() ? "default" : overload));
}

Match match(const Rule& rule, std::string_view name, std::string_view overload) {
  Match best = Match::kNone;
  for (const std::string& pattern : rule.operators) {
    if (covers(pattern, name, overload)) {
      best = std::max(best, pattern.ends_with('*') ? Match::kWildcard : Match::kName);
    }
  }
  const auto excepts = [&](const std::string& pattern) { return covers(pattern, name, overload); };
  return best == Match::kNone || std::ranges::any_of(rule.exceptions, excepts) ? Match::kNone : best;
}

void parse_rules(const std::string& file, std::string_view text, std::deque<Rule>& rules, std::deque<Let>& lets) {
  std::vector<std::pair<size_t, std::string>> joined;
  size_t number = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    if (trim(line).empty() || trim(line).starts_with('#')) {
      continue;
    }
    if (line.starts_with(' ') && !joined.empty()) {
      joined.back().second.append(" ").append(trim(line));
    } else {
      joined.emplace_back(number, trim(line));
    }
  }
  FileParser parser(rules, lets);
  for (const auto& [first_line, line] : joined) {
    try {
      parser.read(line);
    } catch (const std::logic_error& error) {
      throw std::invalid_argument(file + ":" + std::to_string(first_line) + ": " + error.what());
    }
  }
  parser.finish();
}

}  // namespace torch_npu::check
