#include "runtime/warning.h"

#include <c10/util/Exception.h>

namespace torch_npu {
namespace {

WarningSink current_sink = [](const char* message) { TORCH_WARN(message); };

}  // namespace

void set_warning_sink(WarningSink sink) { current_sink = sink; }

void warn(const char* message) { current_sink(message); }

}  // namespace torch_npu
