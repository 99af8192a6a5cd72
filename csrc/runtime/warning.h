// Warnings that reach Python's filters. TORCH_WARN does not when an operator is called through torch.ops.
#pragma once

namespace torch_npu {

using WarningSink = void (*)(const char* message);

// The bindings set this when they load.
void set_warning_sink(WarningSink sink);

// Throws if the user has made such warnings errors.
void warn(const char* message);

}  // namespace torch_npu
