"""Every dense ATen operator has a way to run on npu, read from the dispatcher's tables."""

import re

import pytest
import torch

# Patterns for the operators that have none.
WITHOUT_A_ROUTE = {
    r"cudnn|miopen|mps|mkldnn_(?!convolution$)|cslt|triton|^max_pool2d_backward$": "another vendor's library",
    r"flash_attention|efficient_attention|mem_eff": "a GPU kernel that scaled_dot_product_attention never asks npu for",
    r"semi_structured|int4pack|_mixed_dtypes_linear|_scaled_grouped_mm": "takes weights in a GPU's tile layout",
    r"^_scaled_mm_v2": "the CPU lacks it too, in older releases",
    r"^_philox_": "stateless random numbers, which only CUDA has",
    r"^_resize_output_$": "a hook of the meta device",
    r"^_spsolve$|^_nested_(get|view_from_jagged|from_padded_tensor)": "takes sparse or jagged tensors",
}
COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
OTHER_LAYOUTS = ("SparseCPU", "SparseCsrCPU", "QuantizedCPU", "NestedTensorCPU", "MkldnnCPU")


def has_kernel(name, *keys):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys)


@pytest.fixture(scope="module")
def operators():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return [name for name in names if torch._C._dispatch_has_kernel(f"aten::{name}")]


def test_every_dense_operator_has_a_route(operators):
    dense = (name for name in operators if has_kernel(name, "CPU") or not has_kernel(name, *OTHER_LAYOUTS))
    missing = [name for name in dense if not has_kernel(name, "PrivateUse1", *COMPOSITE)]
    assert [name for name in missing if not any(re.search(pattern, name) for pattern in WITHOUT_A_ROUTE)] == []


@pytest.mark.parametrize("kind", ["Sparse", "SparseCsr", "Quantized", "NestedTensor"])
def test_other_layouts_have_the_cpus_operators(operators, kind):
    on_cpu = [name for name in operators if has_kernel(name, f"{kind}CPU")]
    assert len(on_cpu) > 50 and [name for name in on_cpu if not has_kernel(name, f"{kind}PrivateUse1")] == []


def test_no_other_kernel_can_reach_the_engines_generator(operators):
    """The bridge gives a kernel the device's generator through its argument. One without would use the CPU's."""
    without_argument = set()
    for name in filter(lambda name: has_kernel(name, "CPU", *OTHER_LAYOUTS), operators):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if torch.Tag.nondeterministic_seeded in operator.tags and "Generator" not in str(operator._schema):
            without_argument.add(name)
    restated = {"native_dropout"}
    draw_nothing = {"_fused_sdp_choice", "_nested_tensor_softmax_with_shape"}
    refuse_dropout = {"_scaled_dot_product_flash_attention_for_cpu"}
    assert without_argument <= restated | draw_nothing | refuse_dropout
