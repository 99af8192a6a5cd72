// String arguments that choose among a few modes.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string_view>

namespace torch_npu::ops {

// The position of `given` among `choices`, whatever its case and the spaces around it.
inline size_t parse_choice(const char* op, const char* name, std::string_view given,
                           std::initializer_list<std::string_view> choices) {
  std::string_view word = given.substr(0, given.find_last_not_of(" \t") + 1);
  word.remove_prefix(std::min(word.find_first_not_of(" \t"), word.size()));
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  const auto* found = std::ranges::find_if(
      choices, [&](std::string_view choice) { return std::ranges::equal(word, choice, {}, lower, lower); });
  TORCH_CHECK(found != choices.end(), op, ": expected ", name, " to be one of ", c10::Join(", ", choices),
              ", but got '", given, "'");
  return found - choices.begin();
}

}  // namespace torch_npu::ops
