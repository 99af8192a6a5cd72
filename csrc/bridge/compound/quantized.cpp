// Quantized tensors: the bytes of the integers and, if they are per channel, scales and zero points.
#include <ATen/ceil_div.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <torch/library.h>

#include "bridge/compound/kernels.h"
#include "formats/storage.h"

namespace torch_npu {
namespace {

int64_t elements_per_byte(at::ScalarType dtype) { return dtype == at::kQUInt2x4 ? 4 : dtype == at::kQUInt4x2 ? 2 : 1; }

Parts split_quantized(const at::Tensor& tensor) {
  at::QTensorImpl& source = *at::get_qtensorimpl(tensor);
  const at::ScalarType dtype = tensor.scalar_type();
  const int64_t bytes = at::ceil_div(static_cast<int64_t>(extent_bytes(source)), elements_per_byte(dtype));
  Parts::Dense parts{leading_elements(tensor, caffe2::TypeMeta::Make<uint8_t>(), bytes)};

  at::QuantizerPtr whole = source.quantizer();  // null once it has been split too
  int64_t axis = 0;
  if (const auto* channels = dynamic_cast<const at::PerChannelAffineQuantizer*>(whole.get())) {
    parts.append({channels->scales(), channels->zero_points()});
    axis = channels->axis();
    whole.reset();
  }
  return {std::move(parts),
          [whole, axis, dtype, sizes = c10::DimVector(source.sizes()), strides = c10::DimVector(source.strides()),
           offset = source.storage_offset()](const Parts::Dense& dense, at::Tensor target) {
            const at::QuantizerPtr quantizer =
                whole ? whole : at::make_per_channel_affine_quantizer(dense[1], dense[2], axis, dtype);
            if (!target.defined()) {
              target = at::detail::make_tensor<at::QTensorImpl>(c10::Storage(dense[0].storage()),
                                                                keys_beside(kQuantized, dense[0]),
                                                                c10::scalarTypeToTypeMeta(dtype), quantizer);
            }
            at::QTensorImpl& impl = *at::get_qtensorimpl(target);
            impl.set_storage_keep_dtype(dense[0].storage());
            impl.set_sizes_and_strides(sizes, strides, offset);
            impl.set_quantizer_(quantizer);
            return target;
          }};
}

// PyTorch's copy_ is a composite that hands other devices' tensors to a hook.
void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Plan plan = plan_for(op, kQuantized);
  run_compound_on_engine(op, plan, *stack);
}

// Copies between devices call this with the scales of the source, so it is reached for host results too.
void empty_per_channel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Plan plan = plan_for(op, kQuantized);
  const auto argument = [&](const char* name) -> c10::IValue& {
    return torch::jit::peek(*stack, op.schema().argumentIndexWithName(name).value_or(0), plan.argument_count);
  };
  const at::Device device = c10::device_or_default(argument("device").toOptional<at::Device>());
  for (const char* name : {"scales", "zero_points"}) {
    argument(name) = argument(name).toTensor().to(device);
  }
  if (device.is_privateuseone()) {
    run_compound_on_engine(op, plan, *stack);
  } else {
    op.callBoxed(stack);
  }
}

TORCH_LIBRARY_IMPL(aten, QuantizedPrivateUse1, m) {
  m.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  m.impl("_empty_per_channel_affine_quantized", torch::CppFunction::makeFromBoxedFunction<&empty_per_channel>());
}

constexpr auto kPortable = std::to_array<std::string_view>({
    "aten::empty_like",
    "aten::empty_quantized",
    "aten::q_per_channel_axis",
    "aten::q_per_channel_scales",
    "aten::q_per_channel_zero_points",
    "aten::q_scale",
    "aten::q_zero_point",
    "aten::qscheme",
    "aten::set_",
});

}  // namespace

constinit const Kind kQuantized{"quantized", c10::DispatchKey::Quantized, &split_quantized, kPortable};

}  // namespace torch_npu
