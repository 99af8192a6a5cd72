#include "bridge/blocked_operands.h"

#include "bridge/engine_memory.h"
#include "formats/storage.h"

namespace torch_npu {
namespace {

constexpr int64_t kBlock = 16;

int64_t block_count(int64_t size) { return (size + kBlock - 1) / kBlock; }

// The same memory, read as it lies.
c10::Storage unlabelled(const c10::Storage& storage) {
  c10::DataPtr data = alias_storage(storage).set_data_ptr({});
  data.unsafe_set_device(storage.device());
  return make_storage(std::move(data), storage.nbytes());
}

// The stored form of `b`, as a dense npu tensor of shape ([batch,] column blocks, rows, 16). Undefined unless `b` is
// made of whole matrices of its storage, or if `transposed` of their transposes.
at::Tensor view_blocks(const at::Tensor& b, bool transposed, const Layout& layout) {
  const int64_t rows = layout.sizes[layout.sizes.size() - 2];
  const int64_t columns = layout.sizes.back();
  const int64_t dense = rows * columns;
  const int64_t down = transposed ? -1 : -2;
  const int64_t across = transposed ? -2 : -1;
  const int64_t batch_stride = b.dim() == 3 && b.size(0) > 1 ? b.stride(0) : 0;
  if (b.size(down) != rows || b.size(across) != columns || b.stride(down) != columns || b.stride(across) != 1 ||
      b.storage_offset() % dense != 0 || batch_stride % dense != 0) {
    return {};
  }
  const int64_t column_block = block_count(rows) * kBlock * kBlock;
  const int64_t stored = block_count(columns) * column_block;
  const c10::DimVector sizes{b.size(0), block_count(columns), rows, kBlock};
  const c10::DimVector strides{batch_stride / dense * stored, column_block, kBlock, 1};
  const size_t first = b.dim() == 3 ? 0 : 1;
  at::Tensor blocks = make_tensor(unlabelled(b.storage()), c10::DispatchKey::PrivateUse1, b.dtype());
  blocks.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes).slice(first),
                                                      c10::IntArrayRef(strides).slice(first),
                                                      b.storage_offset() / dense * stored);
  return blocks;
}

bool has_other_layouts(c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& value) {
    return value.isTensor() && (value.toTensor().layout() != at::kStrided || value.toTensor().is_nested());
  });
}

}  // namespace

std::optional<size_t> find_right_matrix(const c10::FunctionSchema& schema) {
  if (!schema.overload_name().empty()) {
    return std::nullopt;
  }
  if (schema.name() == "aten::mm" || schema.name() == "aten::bmm") {
    return 1;
  }
  return schema.name() == "aten::addmm" || schema.name() == "aten::baddbmm" ? std::optional<size_t>(2) : std::nullopt;
}

const BlockedProduct* as_blocked_product(const c10::OperatorHandle& op, size_t right_matrix, torch::jit::Stack& stack) {
  const size_t count = op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, count);
  const at::Tensor& b = arguments[right_matrix].toTensor();
  if (!b.is_privateuseone() || !b.has_storage()) {
    return nullptr;
  }
  const Layout* layout = find_private_layout(*b.storage().unsafeGetStorageImpl());
  // One-byte types have wider blocks, and a conjugate view needs more than reading.
  if (layout == nullptr || layout->format != Format::kFractalNZ || layout->itemsize != b.itemsize() ||
      b.itemsize() == 1 || b.is_complex() || b.numel() == 0 || layout->dense_bytes() == 0 ||
      b.dim() != (op.schema().name().ends_with("bmm") ? 3 : 2) || has_other_layouts(arguments)) {
    return nullptr;
  }
  for (const bool transposed : {false, true}) {
    if (at::Tensor blocks = view_blocks(b, transposed, *layout); blocks.defined()) {
      const bool affine = right_matrix == 2;
      torch::jit::Stack call{affine ? arguments[0] : c10::IValue(),
                             arguments[right_matrix - 1],
                             std::move(blocks),
                             layout->sizes.back(),
                             transposed,
                             affine ? arguments[3] : 0,
                             affine ? arguments[4] : 1};
      torch::jit::drop(stack, count);
      std::ranges::move(call, std::back_inserter(stack));
      static const BlockedProduct* const product = [] {
        const c10::OperatorHandle ours = c10::Dispatcher::singleton().findSchemaOrThrow("npu::_npu_matmul_nz", "");
        return new BlockedProduct{ours, Plan(ours)};
      }();
      return product;
    }
  }
  return nullptr;
}

}  // namespace torch_npu
