// PYTORCH_NPU_ALLOC_CONF, a list such as "expandable_segments:True,per_process_memory_fraction:0.5".
#pragma once

#include <optional>
#include <string_view>

namespace torch_npu {

// The other keys tune the chip's allocator. They are checked, and change nothing here.
struct AllocatorSettings {
  std::optional<double> memory_fraction;
};

// `source` names the text in errors.
AllocatorSettings parse_allocator_settings(std::string_view source, std::string_view text);

// From PYTORCH_NPU_ALLOC_CONF or PYTORCH_ALLOC_CONF, read at the first call that succeeds.
const AllocatorSettings& allocator_settings();

}  // namespace torch_npu
