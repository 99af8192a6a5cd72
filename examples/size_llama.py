"""Trains a Llama on random tokens with FSDP2 and Ascend's fused operators, to show how much memory a step needs.

python -m torch_npu check --dry-run --world-size 64 examples/size_llama.py --model 70b
torchrun --standalone --nproc-per-node 2 examples/size_llama.py --model tiny
"""

import argparse
import dataclasses
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import torch_npu

CAUSAL_MASK_SIZE = 2048  # sparse_mode=2 takes this mask for any length


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    length: int


MODELS = {
    "tiny": Shape(2, 256, 704, 4, 2, 1024, 128),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256, 8192),
    "70b": Shape(80, 8192, 28672, 64, 8, 128256, 8192),
}


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.npu.npu_rms_norm(x, self.weight, 1e-5)[0]
        return y


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.size = shape.heads, shape.width // shape.heads
        self.norms = nn.ModuleList(Norm(shape.width) for _ in range(2))
        counts = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.qkv = nn.ModuleList(nn.Linear(shape.width, count * self.size, bias=False) for count in counts)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate_up = nn.Linear(shape.width, 2 * shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (project(h).unflatten(-1, (-1, self.size)) for project in self.qkv)
        q, k = (torch_npu.npu_rotary_mul(heads, cos, sin) for heads in (q, k))
        attended = torch_npu.npu_fusion_attention(
            q, k, v, self.heads, "BSND", atten_mask=mask, scale=self.size**-0.5, sparse_mode=2
        )[0]
        x = x + self.out(attended.flatten(2))
        result: Tensor = x + self.down(torch_npu.npu_swiglu(self.gate_up(self.norms[1](x))))
        return result


class Llama(nn.Module):
    def __init__(self, shape: Shape, recompute: bool) -> None:
        super().__init__()
        self.size, self.recompute = shape.width // shape.heads, recompute
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.head = nn.Sequential(Norm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1])
        frequencies = 500_000 ** -(torch.arange(0, self.size, 2, device=x.device) / self.size)
        angles = torch.outer(torch.arange(x.size(1), device=x.device), frequencies).repeat(1, 2)[None, :, None]
        mask = x.new_ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.bool).triu(1)
        shared = (angles.cos().to(x.dtype), angles.sin().to(x.dtype), mask)
        for layer in self.layers:
            x = checkpoint(layer, x, *shared, use_reentrant=False) if self.recompute else layer(x, *shared)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


def sharded_model(shape: Shape, recompute: bool) -> Llama:
    """No rank ever holds all the weights: they are sharded while they are only shapes."""
    with torch.device("meta"):
        model = Llama(shape, recompute)
    mesh = init_device_mesh("npu", (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    model.to_empty(device="npu")
    with torch.no_grad():
        for parameter in model.parameters():
            shard = parameter.to_local()  # type: ignore[attr-defined]
            shard.fill_(1) if shard.dim() == 1 else shard.normal_(std=0.02)
    return model


def train(args: argparse.Namespace) -> None:
    shape = MODELS[args.model]
    model = sharded_model(shape, args.recompute)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(args.steps):
        tokens = torch.randint(shape.vocabulary, (args.batch_size, (args.length or shape.length) + 1))
        model(tokens.to("npu")).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        count = sum(parameter.numel() for parameter in model.parameters())
        peak = torch_npu.npu.max_memory_allocated()
        print(f"{count:,} parameters on {dist.get_world_size()} ranks: peak {peak:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--batch-size", type=int, default=1, help="of each rank")
    parser.add_argument("--length", type=int, help="tokens in a sequence; the model's own by default")
    parser.add_argument("--steps", type=int, default=2, help="the optimizer has its state from the second")
    parser.add_argument("--no-recompute", dest="recompute", action="store_false", help="keep all activations")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("expected to be started by torchrun, or by check --dry-run --world-size N")
    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
