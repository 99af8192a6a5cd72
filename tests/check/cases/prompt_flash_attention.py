import torch
from rule_cases import huge, pair, zeros

import torch_npu

OP = "npu::npu_prompt_flash_attention"
f16, bf16, f32, i8 = torch.float16, torch.bfloat16, torch.float32, torch.int8


def tensor(*shape, dtype=f32):
    """A function stands for a tensor, so that none is made at import."""
    return lambda: zeros(*shape, dtype=dtype)


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu_(1).npu()


def attend(b=1, n=2, nk=0, q=4, k=4, d=32, dv=None, layout="BNSD", dtype=f16, cache=None, **options):
    def operand(heads, tokens, size, dtype):
        sizes = {"B": b, "N": heads, "S": tokens, "T": tokens, "D": size, "H": heads * size}
        return huge(*(sizes[axis] for axis in layout.split("_")[0]), dtype=dtype)

    caches = (operand(nk or n, k, size, cache or dtype) for size in (d, dv or d))
    options = {name: value() if callable(value) else value for name, value in options.items()}
    return torch_npu.npu_prompt_flash_attention(
        operand(n, q, d, dtype), *caches, num_heads=n, num_key_value_heads=nk, input_layout=layout, **options
    )


def case(rule, within, beyond, stop_at="", **both):
    return pair("prompt-attention-" + rule, attend, both | within, both | beyond, stop_at=stop_at)


PACKED = {"layout": "TND", "dtype": bf16, "d": 192, "actual_seq_lengths": [1, 4], "actual_seq_lengths_kv": [1, 4]}
SCALE = {"quant_scale2": tensor(1)}
OFFSET = {"quant_scale2": tensor(1), "quant_offset2": tensor(1)}
INT8 = {"dtype": i8, "deq_scale1": tensor(1), "quant_scale1": tensor(1), "deq_scale2": tensor(1)}
MASK = {"atten_mask": tensor(5, 5, dtype=torch.bool)}

CASES = [
    case("dtype", {"dtype": bf16}, {"dtype": f32}),
    case("layout", {"layout": "BNSD_BSND"}, {"layout": "BSND_BNSD"}),
    case("batch", {"b": 65536}, {"b": 65537}, OP),
    case("heads", {"n": 256}, {"n": 257}),
    case("group", {"n": 64}, {"n": 65}, nk=1),
    case("head-size", {"d": 512}, {"d": 513}, layout="BSH"),
    case("value-size", {}, {"dv": 16}),
    case("length", {"k": 20971520}, {"k": 20971521}, OP),
    case("hidden-size", {"n": 127}, {"n": 128}, d=512, layout="BSND"),
    case("hidden-size", {"layout": "BNSD"}, {"layout": "BSH"}, n=128, d=512),
    case("packed-tokens", {}, {"q": 5}, **PACKED),
    case("packed-tokens", {}, {"k": 5}, **PACKED),
    case("packed-head-size", {}, {"d": 256}, **PACKED),
    case("pse-dtype", {"dtype": bf16}, {}, pse_shift=tensor(1, 2, 4, 4, dtype=bf16)),
    case("pse-dtype", {"pse_shift": tensor(1, 2, 4, 4, dtype=f16)}, {"pse_shift": tensor(1, 2, 4, 4)}, **INT8),
    case("pse-shape", {"n": 1}, {}, pse_shift=tensor(1, 1, 4, 4, dtype=f16)),
    case("scale-dtype", {"dtype": bf16}, {}, quant_scale2=tensor(1, dtype=bf16)),
    case("offset", {}, {"quant_offset2": tensor(64)}, **OFFSET),
    case("offset", {}, {"quant_offset2": tensor(1, dtype=bf16)}, dtype=bf16, **OFFSET),
    case("scale-alignment", {"quant_scale2": tensor(2, 32)}, {"d": 16, "quant_scale2": tensor(2, 16)}),
    case("quantized-band", {"next_tokens": 0}, {"next_tokens": -1}, sparse_mode=4, atten_mask=triangle, **SCALE),
    case("quantized-empty-rows", {}, {"q": 5}, sparse_mode=3, atten_mask=triangle, **OFFSET),
    case("quantized-empty-rows", {"next_tokens": 1}, {}, q=5, sparse_mode=14, atten_mask=triangle, **OFFSET),
    case("quantized-empty-rows", {"pre_tokens": 2}, {"pre_tokens": 1}, actual_seq_lengths_kv=[2], **MASK, **OFFSET),
    case("operands", {}, {"cache": bf16}),
    case("operands", {}, {"cache": i8}),
    case("operands", {"nk": 2}, {"nk": 3}, n=4),
    case("lengths", {"actual_seq_lengths": [4]}, {"actual_seq_lengths": [5]}),
    case("lengths", {"b": 2}, {"b": 3}, actual_seq_lengths_kv=[4, 4]),
    case("lengths", {}, {"actual_seq_lengths": None}, **PACKED),
    case("lengths", {}, {"actual_seq_lengths": [4, 1]}, **PACKED),
    case("mask", {"sparse_mode": 4}, {"sparse_mode": 5}, atten_mask=triangle),
    case("mask", {"sparse_mode": 1}, {"sparse_mode": 2}, **MASK),
    case("mask", {"k": 5}, {"k": 6}, **MASK),
    case("mask", MASK, {"atten_mask": tensor(4, 4)}),
    case("scales", {}, {"quant_scale1": None}, **INT8),
    case("scales", {}, {"dtype": f16}, **INT8),
    case("scales", {}, {"quant_scale2": None}, **OFFSET),
    case("scales", {"quant_scale2": tensor(64)}, {"quant_scale2": tensor(32)}),
]
