#include "runtime/settings.h"

#include <cctype>
#include <cstdlib>

namespace torch_npu {

std::optional<std::string> read_setting(const char* name) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const char* raw = std::getenv(name);
  const std::string_view text = raw != nullptr ? raw : "";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) {
    return std::nullopt;
  }
  return std::string(text.substr(first, text.find_last_not_of(kSpaces) - first + 1));
}

std::string fold_setting(std::string_view text) {
  std::string folded;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0) {
      folded.push_back(static_cast<char>(std::tolower(c)));
    }
  }
  return folded;
}

}  // namespace torch_npu
