// The checker's part of torch_npu._C.
#include <set>

#include "check/assumptions.h"
#include "check/checker.h"
#include "check/memory_profile.h"
#include "check/operator_rules.h"
#include "check/races.h"
#include "python/bind.h"
#include "python/sites.h"
#include "runtime/device.h"

namespace torch_npu {
namespace {

using namespace pybind11::literals;

PyObject* python_warn = nullptr;

void warn_at(const std::string& text, const check::Place& place) {
  const py::gil_scoped_acquire gil;
  const py::handle warn(python_warn);
  warn(text, place.file, place.line);
}

py::list list_rules() {
  py::list rules;
  const auto add = [&](const check::Rule& rule) {
    rules.append(py::dict("id"_a = rule.id, "kind"_a = check::kind_name(rule.kind), "chips"_a = rule.chips,
                          "operators"_a = rule.operators, "exceptions"_a = rule.exceptions, "dtypes"_a = rule.dtypes,
                          "when"_a = rule.when, "require"_a = rule.require, "problem"_a = rule.problem,
                          "remedy"_a = rule.remedy, "source"_a = rule.source));
  };
  std::ranges::for_each(check::all_rules(), add);
  std::ranges::for_each(check::race_rules(), add);
  std::ranges::for_each(check::assumption_rules(), add);
  return rules;
}

py::list list_findings() {
  py::list findings;
  for (const check::Finding& found : check::findings()) {
    py::dict fields("kind"_a = check::kind_name(found.rule->kind), "rule"_a = found.rule->id, "operator"_a = found.op,
                    "argument"_a = found.details.argument, "file"_a = found.place.file, "line"_a = found.place.line,
                    "message"_a = found.message, "remedy"_a = found.rule->remedy, "source"_a = found.rule->source,
                    "count"_a = found.count);
    if (const std::optional<check::Place>& other = found.details.other) {
      fields["other_file"] = other->file;
      fields["other_line"] = other->line;
    }
    findings.append(fields);
  }
  return findings;
}

py::dict describe(const check::Origin& origin) {
  const check::Place place = check::place_of(origin.site);
  py::dict fields("file"_a = place.file, "line"_a = place.line, "backward"_a = origin.backward);
  if (origin.library.code != nullptr && origin.library != origin.site) {
    const check::Place library = check::place_of(origin.library);
    fields["library_file"] = library.file;
    fields["library_line"] = library.line;
  }
  return fields;
}

py::dict describe(const check::MemoryMoment& moment) {
  py::list holdings;
  for (const check::Holding& held : moment.holdings) {
    holdings.append(py::make_tuple(held.origin, held.bytes, held.blocks));
  }
  return py::dict("allocation"_a = moment.allocation, "bytes"_a = moment.bytes, "holdings"_a = holdings);
}

py::dict describe(const check::MemoryProfile& profile) {
  const auto describe_all = [](const auto& items) {
    py::list described;
    for (const auto& item : items) {
      described.append(describe(item));
    }
    return described;
  };
  py::dict fields("origins"_a = describe_all(profile.origins), "allocations"_a = profile.allocations,
                  "peak"_a = describe(profile.peak), "timeline"_a = describe_all(profile.timeline),
                  "stretch"_a = profile.stretch);
  if (const std::optional<check::Shortage>& last = profile.last_shortage) {
    fields["shortage"] = py::dict(
        "moment"_a = describe(last->moment), "origin"_a = last->origin, "requested_bytes"_a = last->requested_bytes,
        "available_bytes"_a = last->available_bytes, "fraction"_a = last->fraction, "count"_a = last->count);
  }
  return fields;
}

}  // namespace

void bind_check(py::module_& m) {
  bind(m, "_load_rules", [](const std::string& file, const std::string& text) { check::load_rules(file, text); });
  bind(m, "_register_checker", [](const py::object& classify, const py::object& warn) {
    set_code_classifier(classify.ptr());
    python_warn = warn.inc_ref().ptr();
    check::set_interpreter({&find_site, &find_place, &warn_at});
    check::register_checker();
  });
  bind(m, "_check_mode", [] {
    const check::Mode mode = check::mode();
    return mode == check::Mode::kOff ? "off" : mode == check::Mode::kWarn ? "warn" : "error";
  });
  bind(m, "_set_check_mode", [](const std::string& name) { check::set_mode(check::parse_mode("check.mode", name)); });
  bind(m, "_exchange_allowed", [](const std::vector<std::string>& names) { return check::exchange_allowed(names); });
  bind(m, "_findings", [] { return list_findings(); });
  bind(m, "_clear_findings", [] {
    check::clear_findings();
    check::assume_idle();
  });
  bind(m, "_start_memory_profile", [] { check::start_memory_profile(&find_library_site); });
  bind(m, "_memory_profile", [](int64_t index) { return describe(check::memory_profile(resolve_device(index))); });
  bind(m, "_assume_no_output", [](const std::string& call, const std::string& what) {
    static auto* const calls = new std::set<std::string>();  // under the interpreter's lock
    check::assume(check::Assumption::kNoOutput, *calls->insert(call).first, [&] { return what; });
  });
  bind(m, "_rules", [] { return list_rules(); });
  bind(m, "_rule_problems", [] { return check::rule_problems(); });
  bind(m, "_rule_covers", [](const std::string& pattern, const std::string& name) {
    return check::covers(pattern.substr(0, pattern.find('.')), name, "");
  });
  bind(m, "_check_missing_operator", [](const std::string& name) { check::check_missing_operator(name); });
}

}  // namespace torch_npu
