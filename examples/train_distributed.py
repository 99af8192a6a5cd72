"""Trains a small language model on several NPUs with FSDP2 in bf16, and resumes from its latest checkpoint.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --checkpoints checkpoints
"""

# torch gains `npu` at run time, and torch.distributed.checkpoint does not list its exports.
# mypy: disable-error-code="attr-defined, no-any-return"

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_npu  # noqa: F401

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 256, 64, 4, 2, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Logits, [rows * LENGTH, VOCABULARY]. With more dimensions they would be a view, of which FSDP2 warns."""
        return self.head(self.layers(self.tokens(rows) + self.positions).flatten(0, 1))


class Trainer:
    """Each rank keeps a shard of the weights and of the optimizer's state, in float32."""

    def __init__(self, lr: float, seed: int) -> None:
        torch.manual_seed(seed)
        self.model, self.steps = LanguageModel(), 0
        mesh = dist.init_device_mesh("npu", (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=precision)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)

    def step(self, rows: torch.Tensor) -> float:
        """Learns from this rank's share of `rows`, and returns the loss of them all."""
        rows = rows.chunk(dist.get_world_size())[dist.get_rank()].to("npu")
        loss = F.cross_entropy(self.model(rows[:, :-1]).float(), rows[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        return mean.item()

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.steps = state["steps"]


def checkpoints(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    found = (path for path in folder.iterdir() if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save(trainer: Trainer, folder: Path) -> None:
    """Replaces the checkpoint. The new one gets its name by an atomic rename, so a kill always leaves one whole."""
    unfinished = folder / "step-unfinished"
    if dist.get_rank() == 0 and unfinished.exists():
        shutil.rmtree(unfinished)
    dist.barrier()
    dcp.save({"trainer": trainer}, checkpoint_id=unfinished)  # returns once every rank has flushed its files
    if dist.get_rank() == 0:
        flush(unfinished)
        unfinished.rename(folder / f"step-{trainer.steps}")
        flush(folder)
        for older in checkpoints(folder)[:-1]:
            shutil.rmtree(older)
    dist.barrier()


def resume(trainer: Trainer, folder: Path) -> None:
    """Loads the latest checkpoint, if there is one. Any number of ranks may have saved it."""
    folder.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before the work
    if saved := checkpoints(folder):
        dcp.load({"trainer": trainer}, checkpoint_id=saved[-1])
        report(f"Resumed from {saved[-1]}")


def batch(text: torch.Tensor, size: int, seed: int, step: int) -> torch.Tensor:
    """Random windows of the text, [size, LENGTH + 1]. They depend on neither the ranks nor the run's first step."""
    windows, generator = text.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(hash((seed, step)))
    return windows[torch.randint(len(windows), [size], generator=generator)].long()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, help="a folder, shared by all ranks, to save to and resume from")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--steps", type=int, default=60, help="in all, with those of earlier runs")
    parser.add_argument("--batch-size", type=int, default=16, help="of all ranks together")
    parser.add_argument("--lr", type=float, default=3e-3, help="a resumed run keeps its checkpoint's")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if not (min(args.save_every, args.steps, args.batch_size) > 0 and args.lr > 0):
        parser.error("expected --save-every, --steps, --batch-size and --lr above 0")
    return args


def train(args: argparse.Namespace) -> dict[int, float]:
    """Returns the loss of each step that this run took."""
    ranks = dist.get_world_size()
    if args.batch_size % ranks:
        raise ValueError(f"expected a --batch-size that {ranks} ranks can share equally, but got {args.batch_size}")
    # Python's language reference: a text that every Python has.
    text = torch.frombuffer(bytearray("\n".join(topics.values()), "utf-8"), dtype=torch.uint8)
    trainer, losses = Trainer(args.lr, args.seed), {}
    report(f"Training on {ranks} x {torch.npu.get_device_name()}")
    if args.checkpoints:
        resume(trainer, args.checkpoints)
    for step in range(trainer.steps + 1, args.steps + 1):
        losses[step] = trainer.step(batch(text, args.batch_size, args.seed, step))
        report(f"step {step}/{args.steps}  loss {losses[step]:.3f}")
        if args.checkpoints and (step % args.save_every == 0 or step == args.steps):
            save(trainer, args.checkpoints)
    return losses


def main() -> None:
    args = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("expected to be started by torchrun, as in: torchrun --standalone --nproc-per-node 2 SCRIPT")
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    dist.init_process_group("hccl", device_id=device)
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"train_distributed.py: {error}")
