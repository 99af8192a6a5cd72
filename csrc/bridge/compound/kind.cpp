#include "bridge/compound/kind.h"

#include "formats/storage.h"

namespace torch_npu {
namespace {

c10::DispatchKey key_beside(c10::DispatchKey functionality, const at::Tensor& tensor) {
  return c10::toRuntimePerBackendFunctionalityKey(functionality, tensor.key_set().highestBackendKey());
}

}  // namespace

Parts split(const at::Tensor& tensor) {
  const auto kind =
      std::ranges::find_if(kKinds, [&](const Kind* each) { return tensor.key_set().has(each->functionality); });
  TORCH_CHECK_NOT_IMPLEMENTED(kind != kKinds.end(), "tensors of layout ", tensor.layout(),
                              " are not implemented on npu");
  return (*kind)->split(tensor);
}

c10::DispatchKeySet keys_beside(const Kind& kind, const at::Tensor& part) {
  return c10::DispatchKeySet(key_beside(kind.functionality, part));
}

at::Tensor leading_elements(const at::Tensor& tensor, caffe2::TypeMeta dtype, int64_t count) {
  at::Tensor flat = make_tensor(tensor.storage(), key_beside(c10::DispatchKey::Dense, tensor), dtype);
  flat.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return flat;
}

}  // namespace torch_npu
