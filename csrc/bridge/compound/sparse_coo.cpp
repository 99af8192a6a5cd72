// Sparse COO tensors: indices and values.
#include <ATen/SparseTensorImpl.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "bridge/compound/kind.h"

namespace at::native {
// PyTorch exports this hook for other devices to fill, but does not install its header.
DECLARE_DISPATCH(Tensor (*)(const Tensor&, IntArrayRef), flatten_indices_stub)
}  // namespace at::native

namespace torch_npu {
namespace {

at::SparseTensorImpl& impl_of(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

Parts split_coo(const at::Tensor& tensor) {
  const at::SparseTensorImpl& source = impl_of(tensor);
  return {{source.indices(), source.values()},
          [sizes = c10::DimVector(source.sizes()), sparse_dim = source.sparse_dim(), dense_dim = source.dense_dim(),
           coalesced = source.coalesced()](const Parts::Dense& dense, at::Tensor target) {
            if (!target.defined()) {
              const c10::DeviceGuard guard(dense[1].device());  // the constructor takes the current device
              target =
                  at::detail::make_tensor<at::SparseTensorImpl>(keys_beside(kSparseCoo, dense[1]), dense[1].dtype());
            }
            at::SparseTensorImpl& impl = impl_of(target);
            impl.raw_resize_(sparse_dim, dense_dim, sizes);
            impl.indices_ = dense[0];
            impl.values_ = dense[1];
            impl.set_coalesced(coalesced);
            return target;
          }};
}

// The row-major position of each column of `indices` in a tensor of shape `sizes`. Invariant checks ask for it.
at::Tensor flatten_indices(const at::Tensor& indices, c10::IntArrayRef sizes) {
  at::Tensor positions = at::zeros({indices.size(1)}, indices.options());
  for (int64_t dim = 0; dim < indices.size(0); ++dim) {
    positions.mul_(sizes[dim]).add_(indices[dim]);
  }
  return positions;
}

const at::native::RegisterPRIVATEUSE1Dispatch flattening(at::native::flatten_indices_stub, &flatten_indices);

constexpr auto kPortable = std::to_array<std::string_view>({
    "aten::_coalesced_",
    "aten::_dimI",
    "aten::_dimV",
    "aten::_nnz",
    "aten::_pin_memory",
    "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors",
    "aten::copy_",
    "aten::copy_sparse_to_sparse_",
    "aten::dense_dim",
    "aten::empty",
    "aten::empty_like",
    "aten::is_coalesced",
    "aten::is_pinned",
    "aten::sparse_dim",
});

}  // namespace

constinit const Kind kSparseCoo{"sparse COO", c10::DispatchKey::Sparse, &split_coo, kPortable};

}  // namespace torch_npu
