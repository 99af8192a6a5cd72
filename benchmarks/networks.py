"""The networks whose training steps are timed, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _LlamaLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(2))
        self.projections = nn.ModuleList(
            nn.Linear(width, count * self.head_size, bias=False) for count in (heads, kv_heads, kv_heads)
        )
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-high, low], dim=-1) * sin

        h = self.norms[0](x)
        q, k, v = (project(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for project in self.projections)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        result: Tensor = x + self.down(F.silu(self.gate(h)) * self.up(h))
        return result


class Llama(nn.Module):
    """With grouped heads of size 64. By default it has 19 million parameters."""

    VOCABULARY = 8192

    def __init__(self, layers: int = 4, width: int = 512, hidden: int = 1376) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.VOCABULARY, width)
        self.layers = nn.ModuleList(_LlamaLayer(width, hidden, heads=width // 64, kv_heads=4) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width, eps=1e-5), nn.Linear(width, self.VOCABULARY, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        frequencies = 10000 ** -(torch.arange(32, device=x.device) / 32)
        angles = torch.outer(torch.arange(tokens.size(1), device=x.device), frequencies).repeat(1, 2)
        for layer in self.layers:
            x = layer(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        logits: Tensor = self.head(x)
        return logits.flatten(0, 1)


def _normalized_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _normalized_convolution(inputs, outputs, 3, stride)
        self.second = _normalized_convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _normalized_convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x).relu_())
        return y.add_(self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        _normalized_convolution(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(_ResidualBlock, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
