// Operators that make npu tensors. Every other factory is built on these.
#include "bridge/factories.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <torch/library.h>

#include "formats/storage.h"
#include "runtime/device.h"

namespace torch_npu {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;

at::Tensor fill_if_deterministic(at::Tensor tensor) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

at::Tensor allocate(size_t bytes, at::ScalarType dtype, c10::DeviceIndex index) {
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::isQIntType(dtype), "quantized tensors have no storage formats");
  return make_tensor(allocate_storage(index, bytes), kKey, c10::scalarTypeToTypeMeta(dtype));
}

at::Tensor label_as_fresh(at::Tensor tensor) {
  *find_layout(*tensor.storage().unsafeGetStorageImpl()) = fresh_layout(*tensor.unsafeGetTensorImpl());
  return fill_if_deterministic(std::move(tensor));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                 std::optional<at::Device> device, std::optional<bool> pin_memory,
                 std::optional<at::MemoryFormat> memory_format) {
  at::detail::check_size_nonnegative(sizes);
  const at::ScalarType type = c10::dtype_or_default(dtype);
  at::Tensor tensor = allocate(at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type)), type,
                               factory_device("empty", layout, device, pin_memory));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (memory_format.has_value() && memory_format != at::MemoryFormat::Contiguous) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*memory_format);
  }
  return label_as_fresh(std::move(tensor));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> layout, std::optional<at::Device> device,
                         std::optional<bool> pin_memory) {
  at::detail::check_size_nonnegative(sizes);
  const at::ScalarType type = c10::dtype_or_default(dtype);
  at::Tensor tensor = allocate(at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type)), type,
                               factory_device("empty_strided", layout, device, pin_memory));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return label_as_fresh(std::move(tensor));
}

// A tensor of zeros with a size but no memory, which forward-mode autograd uses.
at::Tensor efficient_zeros(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                           std::optional<at::Layout> layout, std::optional<at::Device> device,
                           std::optional<bool> pin_memory) {
  at::detail::check_size_nonnegative(sizes);
  const at::ScalarType type = c10::dtype_or_default(dtype);
  const c10::Storage storage = allocate_storage(factory_device("_efficientzerotensor", layout, device, pin_memory), 0);
  storage.set_nbytes(at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type)));
  at::Tensor tensor = make_tensor(storage, kKey, c10::scalarTypeToTypeMeta(type), /*zero_tensor=*/true);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
}

}  // namespace

c10::DeviceIndex factory_device(const char* op, std::optional<at::Layout> layout, std::optional<at::Device> device,
                                std::optional<bool> pin_memory) {
  const at::Device target = device.value_or(at::Device(kNpu));
  TORCH_CHECK(target.is_privateuseone(), op, ": Expected NPU tensor options, but got the device ", target);
  TORCH_CHECK_NOT_IMPLEMENTED(c10::layout_or_default(layout) == at::kStrided, op,
                              ": expected the strided layout, but got ", c10::layout_or_default(layout));
  TORCH_CHECK(!pin_memory.value_or(false), op, ": only dense CPU tensors can be pinned");
  return resolve_device(target.index());
}

at::Tensor empty_in_format(c10::IntArrayRef sizes, at::ScalarType dtype, c10::DeviceIndex index, Format format) {
  at::detail::check_size_nonnegative(sizes);
  const Layout layout{format, c10::DimVector(sizes), c10::elementSize(dtype)};
  at::Tensor tensor = allocate(layout.stored_bytes(), dtype, index);
  if (layout.stored_bytes() != layout.dense_bytes()) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(layout.stored_bytes() / layout.itemsize)});
    tensor.zero_();
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  *find_layout(*tensor.storage().unsafeGetStorageImpl()) = layout;
  return fill_if_deterministic(std::move(tensor));
}

}  // namespace torch_npu
