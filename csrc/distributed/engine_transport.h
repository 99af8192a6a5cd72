#pragma once

#include "distributed/c10d.h"
#include "distributed/transport.h"

namespace torch_npu::distributed {

// Over the engine's own backend, such as Gloo.
std::unique_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout);

}  // namespace torch_npu::distributed
