"""One ONNX Runtime operator as a contender."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.harness import Call


def onnx_operator(
    operator: str,
    inputs: Sequence[torch.Tensor | None],
    output_shape: Sequence[int],
    *,
    opset: int = 23,
    **attributes: Any,
) -> Call:
    """Binds the inputs and a preallocated output in place, so that a call neither copies nor allocates them.

    `None` skips an optional input. The output has the first input's dtype.
    """
    # Imported here because the environment of the torchvision comparison has neither.
    import onnxruntime
    from onnx import TensorProto, helper

    types = {torch.float32: TensorProto.FLOAT, torch.float16: TensorProto.FLOAT16, torch.int64: TensorProto.INT64}
    names = ["" if tensor is None else f"input{index}" for index, tensor in enumerate(inputs)]
    bound = {name: tensor.contiguous() for name, tensor in zip(names, inputs, strict=True) if tensor is not None}
    bound["output"] = torch.zeros(output_shape, dtype=bound["input0"].dtype)

    values = [helper.make_tensor_value_info(name, types[tensor.dtype], tensor.shape) for name, tensor in bound.items()]
    node = helper.make_node(operator, names, ["output"], **attributes)
    graph = helper.make_graph([node], operator, values[:-1], values[-1:])
    # The onnx package's default IR version can be newer than the runtime reads.
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Workers may spin during a run, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    binding = session.io_binding()
    for name, tensor in bound.items():
        bind = binding.bind_output if name == "output" else binding.bind_input
        bind(name, "cpu", 0, types[tensor.dtype], list(tensor.shape), tensor.data_ptr())

    def call() -> torch.Tensor:
        session.run_with_iobinding(binding)
        # Going through `bound` keeps alive every tensor whose address the binding holds.
        return bound["output"]

    return call
