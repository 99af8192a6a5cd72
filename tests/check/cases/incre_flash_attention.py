import torch
from rule_cases import huge, ones, pair, zeros

import torch_npu

OP = "npu::npu_incre_flash_attention"
f16, bf16, f32, i8, i32 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32


def tensor(*shape, dtype=f16):
    """A function stands for a tensor, so that none is made at import."""
    return lambda: zeros(*shape, dtype=dtype)


def attend(b=1, n=2, nk=0, q=1, k=32, d=32, dv=None, layout="BNSD", pages=None, dtype=f16, cache=None, **options):
    def operand(axes, heads, tokens, size, dtype):
        sizes = {"B": b, "N": heads, "S": tokens, "D": size, "H": heads * size}
        return huge(*(sizes[axis] for axis in axes.split("_")[0]), dtype=dtype)

    caches = (operand(pages or layout, nk or n, k, size, cache or dtype) for size in (d, dv or d))
    if pages:
        options = {"block_table": tensor(b, 1, dtype=i32), "actual_seq_lengths": [1], "block_size": k, **options}
    options = {name: value() if callable(value) else value for name, value in options.items()}
    return torch_npu.npu_incre_flash_attention(
        operand(layout, n, q, d, dtype), *caches, num_heads=n, num_key_value_heads=nk, input_layout=layout, **options
    )


def case(rule, within, beyond, stop_at="", **both):
    return pair("incre-attention-" + rule, attend, both | within, both | beyond, stop_at=stop_at)


PAGED = {"pages": "BSH"}
INT8 = {"cache": i8, "antiquant_scale": tensor(2, 2, 1, 32)}
ONE = tensor(1, dtype=f32)

CASES = [
    case("dtype", {"dtype": bf16}, {"dtype": f32}),
    case("dtype", {}, {"dtype": i8, "dequant_scale1": ONE, "quant_scale1": ONE, "dequant_scale2": ONE}),
    case("layout", {"layout": "BSND"}, {"layout": "BNSD_BSND"}),
    case("queries", {"q": 16}, {"q": 17}),
    case("batch", {"b": 65536}, {"b": 65537}, OP),
    case("heads", {"n": 256}, {"n": 257}, layout="BSND"),
    case("group", {"n": 64}, {"n": 65}, nk=1),
    case("head-size", {"d": 512}, {"d": 513}, layout="BSH"),
    case("value", {}, {"dv": 16}),
    case("inner-precise", {"inner_precise": 1}, {"inner_precise": 2}),
    case("pse-dtype", {}, {"dtype": bf16}, pse_shift=tensor(1, 2, 1, 32)),
    case("pse-alignment", {"d": 16}, {"d": 24}, pse_shift=tensor(1, 2, 1, 32)),
    case("block-size", {"k": 16}, {"k": 8}, **PAGED),
    case("block-size", {"k": 32}, {"k": 16}, **PAGED, **INT8),
    case("block-size", {}, {"block_size": 0}, **PAGED),
    case("page-layout", {}, {"layout": "BSND"}, pages="BNSD"),
    case("page-width", {"n": 127}, {"n": 128}, OP, d=512, **PAGED),
    case("table-dtype", {}, {"block_table": tensor(1, 1, dtype=torch.int64)}, **PAGED),
    case("table-rows", {}, {"block_table": tensor(2, 1, dtype=i32)}, **PAGED),
    case("antiquant", {"antiquant_scale": tensor(2)}, {"antiquant_scale": tensor(2, dtype=f32)}, **INT8),
    case("antiquant", {"antiquant_scale": tensor(2, 64)}, {"antiquant_scale": tensor(2, 1, 64)}, **INT8),
    case("antiquant", {"antiquant_offset": tensor(2, 2, 1, 32)}, {"antiquant_offset": tensor(2, 1)}, **INT8),
    case("scale-dtype", {"dtype": bf16}, {}, quant_scale2=tensor(1, dtype=bf16)),
    case("offset-dtype", {"quant_offset2": ONE}, {"quant_offset2": tensor(1)}, quant_scale2=ONE),
    case("operands", {"nk": 2}, {"nk": 3}, n=4),
    case("operands", {"atten_mask": tensor(1, 32, dtype=i8)}, {"atten_mask": tensor(1, 32)}),
    case("operands", {"b": 2}, {"b": 3}, actual_seq_lengths=[4, 4]),
    case("table", {}, {"actual_seq_lengths": None}, **PAGED),
    case("table", {"actual_seq_lengths": [32]}, {"actual_seq_lengths": [33]}, **PAGED),
    case("table", {}, {"block_table": lambda: ones(1, 1, dtype=i32)}, **PAGED),
    case("scales", {}, {"dequant_scale1": ONE}, quant_scale2=ONE),
    case("scales", {"quant_scale2": ONE}, {}, quant_offset2=ONE),
]
