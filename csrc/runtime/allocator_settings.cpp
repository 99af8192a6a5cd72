#include "runtime/allocator_settings.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/settings.h"

namespace torch_npu {
namespace {

std::optional<double> to_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

bool is_count(std::string_view text) { return !text.empty() && text.find_first_not_of("0123456789") == text.npos; }

struct Kind {
  const char* description;
  bool (*accepts)(std::string_view value);
};

constexpr Kind kFlag{"True or False", [](std::string_view value) { return value == "true" || value == "false"; }};
constexpr Kind kCount{"a whole number", &is_count};
constexpr Kind kPageSize{"1g", [](std::string_view value) { return value == "1g"; }};
constexpr Kind kFraction{"a number from 0 to 1", [](std::string_view value) {
                           const double number = to_number(value).value_or(-1);
                           return number >= 0 && number <= 1;
                         }};
constexpr Kind kDivisions{"a whole number or a [list]", [](std::string_view value) {
                            return is_count(value) || (value.starts_with('[') && value.ends_with(']'));
                          }};

struct Key {
  std::string_view name;
  Kind kind;
};

constexpr std::string_view kMemoryFraction = "per_process_memory_fraction";
constexpr std::array kKeys = {
    Key{"base_addr_aligned_kb", kCount},
    Key{"expandable_segments", kFlag},
    Key{"garbage_collection_threshold", kFraction},
    Key{"large_segment_size_mb", kCount},
    Key{"max_non_split_rounding_mb", kCount},
    Key{"max_split_size_mb", kCount},
    Key{"multi_stream_lazy_reclaim", kFlag},
    Key{"page_size", kPageSize},
    Key{kMemoryFraction, kFraction},
    Key{"pin_memory_expandable_segments", kFlag},
    Key{"pinned_max_cached_size_mb", kCount},
    Key{"pinned_max_round_threshold_mb", kCount},
    Key{"pinned_mem_register", kFlag},
    Key{"pinned_reserve_segment_size_mb", kCount},
    Key{"pinned_use_background_threads", kFlag},
    Key{"release_lock_on_npumalloc", kFlag},
    Key{"roundup_power2_divisions", kDivisions},
    Key{"segment_size_mb", kCount},
    Key{"throw_on_npumalloc_oom", kFlag},
};

// Removes the first entry from `rest`. A comma in brackets belongs to the value.
std::string_view take_entry(std::string_view& rest) {
  size_t end = 0;
  for (bool in_list = false; end < rest.size() && (in_list || rest[end] != ','); ++end) {
    in_list = rest[end] == '[' || (in_list && rest[end] != ']');
  }
  const std::string_view entry = rest.substr(0, end);
  rest.remove_prefix(std::min(end + 1, rest.size()));
  return entry;
}

AllocatorSettings parse(std::string_view source, std::string_view text, bool skip_unknown) {
  AllocatorSettings settings;
  const std::string folded = fold_setting(text);
  for (std::string_view rest = folded; !rest.empty();) {
    const std::string_view entry = take_entry(rest);
    const std::string_view name = entry.substr(0, entry.find(':'));
    const std::string_view value = entry.substr(std::min(name.size() + 1, entry.size()));
    const auto* key = std::ranges::find(kKeys, name, &Key::name);
    if (key == kKeys.end()) {
      TORCH_CHECK_VALUE(skip_unknown || entry.empty(), source, ": Unrecognized key '", name,
                        "': expected one of the npu allocator's, such as ", kMemoryFraction);
      continue;
    }
    TORCH_CHECK_VALUE(key->kind.accepts(value), source, ": expected ", name, " to be ", key->kind.description,
                      ", but got '", value, "'");
    if (name == kMemoryFraction) {
      settings.memory_fraction = to_number(value);
    }
  }
  return settings;
}

AllocatorSettings read_environment() {
  const auto ours = read_setting("PYTORCH_NPU_ALLOC_CONF");
  const auto shared = read_setting("PYTORCH_ALLOC_CONF");
  TORCH_CHECK_VALUE(!ours || !shared, "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are set; expected only one");
  // The shared variable may hold other devices' keys.
  return shared ? parse("PYTORCH_ALLOC_CONF", *shared, /*skip_unknown=*/true)
                : parse_allocator_settings("PYTORCH_NPU_ALLOC_CONF", ours.value_or(""));
}

}  // namespace

AllocatorSettings parse_allocator_settings(std::string_view source, std::string_view text) {
  return parse(source, text, /*skip_unknown=*/false);
}

const AllocatorSettings& allocator_settings() {
  static const AllocatorSettings settings = read_environment();
  return settings;
}

}  // namespace torch_npu
