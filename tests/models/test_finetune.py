"""examples/finetune.py follows the loss curve of unfused training."""

import copy
import subprocess
import sys
from itertools import islice

import pytest
import torch
import transformers

from examples import finetune, generate


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(finetune.MODEL)


def curve(model, data, lr, fused):
    trainer = finetune.Trainer(model, lr, fused)
    return torch.stack([trainer.step(rows).cpu() for rows in data])


def assert_follows_unfused(model, data, lr):
    """Within 2% at each step. The fused loss is bf16, whose rounding alone is up to 0.4%."""
    fused, unfused = (curve(copy.deepcopy(model).npu(), data, lr, fused) for fused in (True, False))
    torch.testing.assert_close(fused, unfused, rtol=0.02, atol=0)
    return fused


def test_dense(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(finetune.MODEL, dtype=torch.bfloat16)
    data = list(islice(finetune.batches(tokenizer, finetune.language_reference(), 2, 64, seed=0), 4))
    losses = assert_follows_unfused(model, data * 2, lr=2e-4)
    assert losses[4:].mean() < 0.8 * losses[:4].mean()


def test_mixture_of_experts(tokenizer):
    data = list(islice(finetune.batches(tokenizer, finetune.language_reference(), 2, 64, seed=0), 4))
    # At 1e-3 and above the loss spikes now and then, and a flipped choice of experts decides when.
    losses = assert_follows_unfused(finetune.small_moe(len(tokenizer)), data * 5, lr=5e-4)
    assert losses[-4:].mean() < 0.8 * losses[:4].mean()


@pytest.mark.parametrize("kind", finetune.FAMILY)
def test_each_family_has_the_unfused_gradients_in_fp32(kind):
    options = {
        "mistral": {"sliding_window": 5},
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    }.get(kind, {})
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=211, num_hidden_layers=2, **sizes, **options)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(211, (2, 19))

    def gradients(model, tokens):
        return [each.cpu() for each in torch.autograd.grad(model(tokens, labels=tokens).loss, [*model.parameters()])]

    on_npu = copy.deepcopy(model).npu()
    with finetune.fused_operators(on_npu):
        fused = gradients(on_npu, tokens.npu())
    torch.testing.assert_close(fused, gradients(model, tokens))


def test_a_saved_model_generates(tmp_path):
    def run(example, *arguments):
        done = subprocess.run([sys.executable, example.__file__, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    text, folder = tmp_path / "text.txt", str(tmp_path / "tuned")
    text.write_text("The lighthouse is green. " * 40)
    log = run(finetune, "--text", str(text), "--steps", "2", "--length", "16", "--batch-size", "1", "--save", folder)
    assert "step 2/2" in log
    assert "Paris" in run(generate, "What is the capital of France?", "--model", folder, "--max-new-tokens", "12")
