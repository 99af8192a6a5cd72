"""Pretrained models give the CPU's outputs."""

import copy

import pytest
import torch
import transformers

import torch_npu

PROMPTS = ["The capital of France is", "A portable device runs the same programs as the chip does, and"]


def on_both(model, call, **inputs):
    """The results of a call on npu and on the CPU, both on the CPU."""
    with torch.no_grad():
        expected = call(model, **inputs)
        actual = call(copy.deepcopy(model).npu(), **{name: tensor.npu() for name, tensor in inputs.items()})
    assert actual.device.type == "npu"
    return actual.cpu(), expected


def logits(model, **inputs):
    return model(**inputs).logits


def generate(model, **inputs):
    return model.generate(**inputs, max_new_tokens=8, do_sample=False)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="module")
def prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


def test_gpt2(gpt2, prompts):
    assert_near(*on_both(gpt2, logits, **prompts))
    assert torch.equal(*on_both(gpt2, generate, **prompts))


def test_gpt2_samples_repeatably(gpt2, prompts):
    model, inputs = copy.deepcopy(gpt2).npu(), {name: tensor.npu() for name, tensor in prompts.items()}

    def sample(seed):
        transformers.set_seed(seed)
        return model.generate(**inputs, max_new_tokens=4, do_sample=True, top_p=0.95).tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["padded", "unpadded"])
def test_gpt2_with_flash_attention(gpt2, prompts, rows):
    inputs = {name: tensor[rows] for name, tensor in prompts.items()}
    on_device = {name: tensor.npu() for name, tensor in inputs.items()}
    tokens = inputs["attention_mask"].bool()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "openai-community/gpt2", attn_implementation="flash_attention_2", dtype=torch.float16, device_map="npu"
    )
    with torch.no_grad():
        exact, stock = logits(gpt2, **inputs), logits(copy.deepcopy(gpt2).half(), **inputs)
        with torch_npu._C._OperatorLog() as log:
            actual = logits(model, **on_device)
    assert any("npu::npu_fusion_attention" in str(event) for event in log.events)

    # In float16, on any device, a whole row of GPT-2's logits can shift by 2, which changes no probability.
    def error(half):
        return (half.cpu().float().log_softmax(2) - exact.log_softmax(2))[tokens].abs().max()

    assert error(actual) <= 2 * error(stock)
    assert torch.equal(generate(model, **on_device).cpu(), generate(gpt2, **inputs))


def test_distilbert():
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(["Paris is the [MASK] of France.", "Hello."], padding=True, return_tensors="pt")
    actual, expected = on_both(transformers.AutoModelForMaskedLM.from_pretrained(name), logits, **inputs)
    assert_near(actual, expected)
    assert tokenizer.decode(actual[inputs["input_ids"] == tokenizer.mask_token_id].argmax(1)) == "capital"


def test_resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_near(*on_both(model, logits, pixel_values=torch.randn(2, 3, 96, 96)))


def test_whisper_tiny():
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    seconds = torch.arange(16000) / 16000
    chirp = torch.sin(2000 * seconds**2).numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    start = torch.tensor([[model.config.decoder_start_token_id]])
    assert_near(*on_both(model, logits, **features, decoder_input_ids=start))
    assert torch.equal(*on_both(model, generate, **features))
