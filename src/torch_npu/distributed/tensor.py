"""How DTensor may split the operators that `scaled_dot_product_attention` becomes on an NPU. Importing registers it."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

__all__: list[str] = []

_BATCH, _HEADS = 0, 1

# PyTorch 2.14 renamed it.
_FILTER = "full_mesh_strategy_filter"
if _FILTER not in inspect.signature(expand_to_full_mesh_op_strategy).parameters:
    _FILTER = "is_valid_strategy_cb"


def _placement(name: str, shape: Sequence[int], dim: int) -> Placement:
    """Of an argument, when the work is split along `dim` of [batch, head, position, size]."""
    if name == "attn_bias":  # which broadcasts
        dim -= 4 - len(shape)
        return Shard(dim) if dim >= 0 and shape[dim] > 1 else Replicate()
    return Shard(dim) if shape else Replicate()


def _splits_evenly(inputs: list[DTensorSpec], _outputs: object) -> bool:
    """Otherwise a rank's query heads could belong to another rank's key heads."""
    return all(
        size % shards == 0 for spec in inputs for size, shards in zip(spec.shape, spec.num_shards_map, strict=True)
    )


def _attention_strategy(split_results: int, call: OpSchema) -> OpStrategy:
    """The first `split_results` results are split as the query is. The rest are absent, numbers or scalars."""
    schema = call.op._schema
    shapes = {
        argument.name: value.shape
        for argument, value in zip(schema.arguments, call.args_schema, strict=False)
        if isinstance(value, OpStrategy)
    }

    def results(placement: Placement) -> list[Placement | None]:
        return [placement if index < split_results else None for index in range(len(schema.returns))]

    choices = [results(Replicate()) + [Replicate()] * len(shapes)]
    for dim in (_HEADS, _BATCH):
        choices.append(results(Shard(dim)) + [_placement(name, shape, dim) for name, shape in shapes.items()])
    options: dict[str, Any] = {"input_index": len(schema.returns), _FILTER: _splits_evenly}
    return expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, choices, **options)


for _operator, _split_results in (
    (torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default, 2),
    (torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default, 3),
):
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        _operator, functools.partial(_attention_strategy, _split_results)
    )
