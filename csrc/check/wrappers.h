// Applies rules to the calls that do not cross the bridge.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_npu::check {

// Puts a kernel in front of each operator that a rule names but the bridge would not see, such as a composite one, and
// in front of the Ascend operators' CPU kernels.
void install_wrappers();

bool is_wrapped(const c10::OperatorHandle& op);

}  // namespace torch_npu::check
