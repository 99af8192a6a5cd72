"""transformers' Trainer finds the device, trains in mixed precision, and resumes exactly."""

from pathlib import Path

import pytest
import torch
import transformers

STEPS = 12


def train(folder, resume=None, **arguments):
    """Teaches a small GPT-2, dropout included, to count. Returns the trainer and the dtypes of its logits."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    dtypes = set()
    model.lm_head.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    rows = (torch.arange(32)[:, None] + torch.arange(16)) % 32
    settings = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        learning_rate=1e-2,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume_from_checkpoint=resume)
    return trainer, dtypes


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_fine_tunes_and_resumes_to_the_same_loss(tmp_path, precision, dtype):
    whole, dtypes = train(tmp_path / "whole", **{precision: True})
    assert (whole.model.device.type, dtypes) == ("npu", {dtype})
    assert losses(whole)[-1] < 0.7 * losses(whole)[0]

    checkpoint = tmp_path / "whole" / f"checkpoint-{STEPS // 2}"
    resumed, _ = train(tmp_path / "resumed", str(checkpoint), **{precision: True})
    assert len(losses(resumed)) == STEPS and losses(resumed) == losses(whole)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_keeps_to_its_npu_code_under_transfer_to_npu(run_python):
    program = f"""
        import sys
        from torch_npu.contrib import transfer_to_npu

        sys.path.append({str(Path(__file__).parent)!r})
        from test_trainer import losses, train

        whole, _ = train("whole", bf16=True)
        resumed, _ = train("resumed", "whole/checkpoint-{STEPS // 2}", bf16=True)
        print(whole.args.device.type, losses(resumed) == losses(whole))
    """
    assert run_python(program).splitlines()[-1] == "npu True"
