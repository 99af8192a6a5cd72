// Keeping storage formats through checkpoints and copies of whole storages.
#pragma once

#include <c10/core/Storage.h>

namespace torch_npu {

// Makes torch.save write each npu tensor's format as the chip does, and torch.load restore it.
void register_serialization();

// A copy of an npu storage, in the same format.
c10::Storage clone_storage(const c10::Storage& npu);

}  // namespace torch_npu
