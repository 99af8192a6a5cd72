"""One decoding step over a paged KV cache, beside PyTorch's attention on the same keys stored contiguously."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import Call, Case, Peer, Target, Workload, on_npu

BATCH, TOKENS, HEADS, KV_HEADS, SIZE, PAGE = 8, 4096, 32, 8, 128, 128
SCALE = SIZE**-0.5

NEAR_READ_SPEED = Target("≥ 60% of read", lambda timings: (timings.share_of_copy or 0.0) >= 0.6)


def _shuffled_table() -> torch.Tensor:
    return torch.randperm(BATCH * TOKENS // PAGE, dtype=torch.int32).view(BATCH, -1)


def _stock(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query.unsqueeze(2), key, value, enable_gqa=True).squeeze(2)


def _stock_folded(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The heads of a group as rows of one query, so that each key is read once."""
    return F.scaled_dot_product_attention(query.unflatten(1, (KV_HEADS, -1)), key, value).flatten(1, 2)


def _peers(query: torch.Tensor, caches: list[torch.Tensor], table: torch.Tensor) -> dict[Peer, list[Call]]:
    tensors = [query, *(cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches)]
    typed = {Peer.EAGER: [each.bfloat16() for each in tensors], Peer.FLOAT: [each.float() for each in tensors]}
    return {peer: [partial(_stock, *each), partial(_stock_folded, *each)] for peer, each in typed.items()}


def _bf16(heads: int) -> Workload:
    query, table = torch.randn(BATCH, heads, SIZE, dtype=torch.bfloat16), _shuffled_table()
    caches = [torch.randn(table.numel(), PAGE, KV_HEADS, SIZE, dtype=torch.bfloat16) for _ in range(2)]
    *operands, pages, out = on_npu(query, *caches, table, torch.empty_like(query))
    lengths = torch.full((BATCH,), TOKENS, dtype=torch.int32)

    def ours() -> torch.Tensor:
        torch_npu._npu_paged_attention(*operands, KV_HEADS, heads, SCALE, pages, lengths, out)
        return out

    return Workload(ours, _peers(query, caches, table), traffic=2 * caches[0].nbytes, only_reads=True)


def _int8() -> Workload:
    query, table = torch.randn(BATCH, HEADS, SIZE, dtype=torch.bfloat16), _shuffled_table()
    caches = [torch.randint(-128, 128, (table.numel(), PAGE, KV_HEADS, SIZE), dtype=torch.int8) for _ in range(2)]
    # Powers of two, so that the peers' bf16 caches hold the same values.
    scales = torch.randint(-7, -5, (2, KV_HEADS, SIZE)).bfloat16().exp2()
    *operands, pages, factors = on_npu(query.view(BATCH, 1, -1), *(cache.flatten(2) for cache in caches), table, scales)

    def ours() -> torch.Tensor:
        out: torch.Tensor = torch_npu.npu_fused_infer_attention_score(
            *operands,
            actual_seq_lengths_kv=[TOKENS] * BATCH,
            antiquant_scale=factors,
            block_table=pages,
            block_size=PAGE,
            num_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            scale=SCALE,
        )[0]
        return out.view(query.shape)

    dequantized = [cache * scale for cache, scale in zip(caches, scales, strict=True)]
    return Workload(ours, _peers(query, dequantized, table), traffic=2 * caches[0].nbytes, only_reads=True)


CASES = [
    Case(f"paged decoding {BATCH}x{TOKENS} bf16", partial(_bf16, HEADS), NEAR_READ_SPEED),
    Case(f"paged decoding {BATCH}x{TOKENS} bf16, ungrouped heads", partial(_bf16, KV_HEADS), NEAR_READ_SPEED),
    Case(f"paged decoding {BATCH}x{TOKENS} int8 cache", _int8),
]
