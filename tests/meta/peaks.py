"""Prints the peak and the final allocated memory of some small programs, on whichever engine is chosen."""

import gc
import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torch_npu
from examples import size_llama


def train(model, optimizer, loss, scaler=None):
    for _ in range(2):
        if scaler is None:
            loss(model).backward()
            optimizer.step()
        else:
            scaler.scale(loss(model)).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
    return model, optimizer


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(16 * 16 * 16, 10)).npu()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = torch.randn(8, 16, 32, 32).npu(), torch.randint(10, (8,)).npu()
    return train(model, optimizer, lambda model: F.cross_entropy(model(images), labels))


def mixed_precision():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2).npu()
    x = torch.randn(4, 64, 128).npu()

    def loss(model):
        with torch.autocast("npu", torch.float16):
            return model(x).square().mean()

    return train(model, torch.optim.AdamW(model.parameters(), fused=True), loss, torch.amp.GradScaler("npu", 1.0))


def recurrence():
    model, x = nn.LSTM(64, 128, 2).npu(), torch.randn(12, 16, 64).npu()
    return train(model, torch.optim.Adam(model.parameters(), foreach=True), lambda model: model(x)[0].sum())


def experts():
    x = torch.randn(256, 128, dtype=torch.bfloat16).npu().requires_grad_()
    weights = torch.randn(8, 128, 128, dtype=torch.bfloat16).npu()
    probabilities, chosen = (x[:, :8].float()).softmax(-1).topk(2)
    rows, order = torch_npu.npu_moe_token_permute(x, chosen.int())
    counts = torch.bincount(chosen.flatten(), minlength=8)
    with torch.no_grad():
        torch_npu.npu_grouped_matmul(
            [rows], [torch_npu.npu_format_cast(weights, 2)], group_list=counts.cumsum(0), split_item=2, group_type=0
        )
    torch_npu.npu_moe_token_unpermute(rows, order, probabilities.bfloat16()).sum().backward()
    return x


def sharded_llama():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    model = size_llama.sharded_model(size_llama.MODELS["tiny"], recompute=True)
    tokens = torch.randint(1024, (2, 129)).npu()
    kept = train(model, torch.optim.AdamW(model.parameters()), lambda model: model(tokens))
    dist.destroy_process_group()
    return kept


def measure():
    figures = {}
    for program in (convolutions, mixed_precision, recurrence, experts, sharded_llama):
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        kept = program()
        figures[program.__name__] = [torch.npu.max_memory_allocated() - before, torch.npu.memory_allocated() - before]
        del kept
    return figures


if __name__ == "__main__":
    print(json.dumps(measure()))
