// Following values on the host, as far as that is cheap.
#pragma once

#include "engines/meta/call.h"

namespace torch_npu::meta {

// Works out what the operator has left in the aliases that it wrote and in its `results`.
void follow_values(const Call& call, const Stack& results);

// Whether values decide the operator's shapes, or leave the device through it.
bool reads_values(const Call& call);

// Runs such an operator, and reports what it assumed.
Stack read_values(const Call& call);

// A collective has no results, and its peers are taken to hold what this rank holds.
void run_collective(const Call& call);

}  // namespace torch_npu::meta
