// Says what a chip would refuse, race on, be slow at or do differently. docs/checking.md describes it.
#pragma once

#include "check/findings.h"

namespace torch_npu::check {

// Call once, after the bridge is registered and the rules are loaded.
void register_checker();

// For the whole process.
void set_mode(Mode mode);

// Takes all work so far as finished, so that nothing later races with it.
void assume_idle();

}  // namespace torch_npu::check
