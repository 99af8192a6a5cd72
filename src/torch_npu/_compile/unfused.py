"""Runs a graph as its source would run: operator by operator, at the same lines and on the same streams."""

from typing import Any

from torch import fx
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint, noop_context_fn

from torch_npu import npu
from torch_npu._compile.graphs import Function, all_nodes, called_from, place_of, with_steps


def _stream_index(node: fx.Node) -> int | None:
    """Dynamo turns a stream context into a note on each node inside it."""
    return node.meta.get("custom", {}).get("stream")  # type: ignore[no-any-return]


def uses_streams(graph: fx.GraphModule) -> bool:
    return any(
        _stream_index(node) is not None or getattr(node.target, "_qualified_op_name", "").startswith("streams::")
        for node in all_nodes(graph)
    )


def _checkpoint(region: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's operator leaves the generators to AOTAutograd, so by itself it would recompute with new numbers."""
    context = region.meta.get("_checkpoint_context_fn", noop_context_fn)
    kwargs.update(use_reentrant=False, context_fn=context)
    return checkpoint(region, *args, **kwargs)


def _step(node: fx.Node, function: Function) -> Function:
    step = called_from(place_of(node), _checkpoint if function is tag_activation_checkpoint else function)
    if (index := _stream_index(node)) is None:
        return step

    def on_stream(*args: Any, **kwargs: Any) -> Any:
        with npu.stream(get_external_object_by_index(index)):
            return step(*args, **kwargs)

    return on_stream


def unfused(graph: fx.GraphModule) -> Function:
    return with_steps(graph, _step).forward
