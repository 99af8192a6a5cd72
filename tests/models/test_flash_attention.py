"""transformers' flash_attention_2 route reaches npu_fusion_attention, and follows eager attention on the CPU."""

import copy

import pytest
import torch
import transformers

import torch_npu

LENGTHS = [19, 7, 12]


@pytest.fixture
def eager():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,  # wide enough for the weights of attention to be far from even
        pad_token_id=0,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.bfloat16().float()


@pytest.fixture
def rows():
    return [torch.randint(1, 64, (length,)) for length in LENGTHS]


def with_flash_attention(eager, dtype):
    config = copy.deepcopy(eager.config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2", dtype=dtype)
    model.load_state_dict(eager.state_dict())
    return model.npu()


def padded(rows, side):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = (tokens > 0).long()
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}


def packed(rows, **options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": row.tolist()} for row in rows])
    return {name: value for name, value in batch.items() if name != "labels"}


BATCHES = {
    "right-padded": lambda rows: padded(rows, "right"),
    "left-padded": lambda rows: padded(rows, "left"),
    "packed by positions": packed,
    "packed by lengths": lambda rows: packed(rows, return_flash_attn_kwargs=True),
}


def on_npu(batch):
    return {name: value.npu() if torch.is_tensor(value) else value for name, value in batch.items()}


def logits_and_gradients(model, batches):
    """Of the tokens that are not padding, with a loss that teaches the model to repeat them."""
    model.zero_grad()
    logits = torch.cat([model(**batch, use_cache=False).logits[batch["input_ids"] > 0] for batch in batches]).float()
    tokens = torch.cat([batch["input_ids"][batch["input_ids"] > 0] for batch in batches])
    torch.nn.functional.cross_entropy(logits, tokens).backward()
    return [logits.detach().cpu(), *(parameter.grad.float().cpu() for parameter in model.parameters())]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batching", ["one row at a time", *BATCHES])
def test_training_follows_eager_attention(eager, rows, batching, dtype):
    single_rows = [{"input_ids": row[None]} for row in rows]
    batches = [BATCHES[batching](rows)] if batching in BATCHES else single_rows
    model = with_flash_attention(eager, dtype)
    with torch_npu._C._OperatorLog() as log:
        actual = logits_and_gradients(model, [on_npu(batch) for batch in batches])
    assert any("npu::npu_fusion_attention_grad" in str(event) for event in log.events)

    stock = logits_and_gradients(copy.deepcopy(eager).to(dtype), single_rows)
    for ours, rounded, exact in zip(actual, stock, logits_and_gradients(eager, single_rows), strict=True):
        assert (ours - exact).norm() <= 2 * (rounded - exact).norm()


def test_generation_with_a_cache_follows_eager_attention(eager, rows):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompts = {name: value for name, value in padded(rows, "left").items() if name != "position_ids"}
    generated = with_flash_attention(eager, torch.float16).generate(**on_npu(prompts), **options)
    logits = torch.stack(generated.logits, 1).cpu()
    for row, continuation, ours in zip(rows, generated.sequences[:, -4:].cpu(), logits, strict=True):
        exact = eager(torch.cat([row, continuation[:-1]])[None]).logits[0, -4:]
        torch.testing.assert_close(ours, exact, rtol=0, atol=0.02)
