// Remembers who last used each block of memory, and finds the uses that nothing orders.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <span>

#include "check/findings.h"
#include "runtime/stream_listener.h"

namespace torch_npu::check {

// One tensor of a call.
struct Use {
  const at::Tensor* tensor;
  int position;  // of the argument; -1 for a result
  bool written;
  bool partial = false;  // only some elements are used, chosen by the values of other tensors
  bool judged = false;   // earlier in the same call, so it is only remembered
};

// The schema lives for ever.
struct Call {
  const c10::FunctionSchema* schema;
  Site site;
};

StreamListener& race_listener();

// The rules that races are reported under.
std::span<const Rule> race_rules();

// Reports a race between these uses, on `stream`, and an earlier one. Unless that raises, they are then remembered.
// A use of host memory belongs to an asynchronous copy.
void use_on_stream(const Call& call, c10::Stream stream, std::span<const Use> uses);

// The same for the host's own uses, which are over at once.
void use_on_host(const Call& call, std::span<const Use> uses);

// Whether a copy that the host has not waited for uses this storage.
bool is_being_copied(const c10::Storage& host);

// Each waits for the other's work so far.
void order_both_ways(c10::Stream a, c10::Stream b);

}  // namespace torch_npu::check
