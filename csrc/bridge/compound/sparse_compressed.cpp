// Sparse CSR, CSC, BSR and BSC tensors: compressed indices, plain indices and values.
#include <ATen/SparseCsrTensorImpl.h>

#include "bridge/compound/kind.h"

namespace torch_npu {
namespace {

at::SparseCsrTensorImpl& impl_of(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

Parts split_compressed(const at::Tensor& tensor) {
  const at::SparseCsrTensorImpl& source = impl_of(tensor);
  return {
      {source.compressed_indices(), source.plain_indices(), source.values()},
      [sizes = c10::DimVector(source.sizes()), layout = source.layout()](const Parts::Dense& dense, at::Tensor target) {
        const at::Tensor& values = dense[2];
        if (!target.defined()) {
          target = at::detail::make_tensor<at::SparseCsrTensorImpl>(keys_beside(kSparseCompressed, values),
                                                                    values.device(), layout, values.dtype());
        }
        impl_of(target).set_layout(layout);
        impl_of(target).set_member_tensors(dense[0], dense[1], values, c10::IntArrayRef(sizes));
        return target;
      }};
}

constexpr auto kPortable = std::to_array<std::string_view>({
    "aten::_nnz",
    "aten::_pin_memory",
    "aten::copy_",
    "aten::dense_dim",
    "aten::empty",
    "aten::empty_like",
    "aten::is_pinned",
    "aten::sparse_dim",
});

}  // namespace

constinit const Kind kSparseCompressed{"sparse compressed", c10::DispatchKey::SparseCsr, &split_compressed, kPortable};

}  // namespace torch_npu
