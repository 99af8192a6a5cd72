#pragma once

#include "distributed/c10d.h"
#include "distributed/transport.h"

namespace torch_npu::distributed {

// Over the engine's own backend, such as Gloo.
std::unique_ptr<Transport> make_transport(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout);

// Makes a backend, such as NCCL, that moves the memory of `device` between `size` ranks. Each of them calls this with
// the same `name`. It returns null on all if their devices cannot be linked.
using MakeLink = std::function<c10::intrusive_ptr<c10d::Backend>(
    const std::string& name, int rank, int size, c10::Device device, std::chrono::milliseconds timeout)>;

// For an engine whose memory is not the host's. `host` carries host tensors, and copies of those that no link can.
std::unique_ptr<Transport> make_linking_transport(c10::intrusive_ptr<c10d::Backend> host, MakeLink make_link,
                                                  std::chrono::milliseconds timeout);

}  // namespace torch_npu::distributed
