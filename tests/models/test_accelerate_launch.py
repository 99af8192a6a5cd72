"""`accelerate launch` runs a Trainer script that knows nothing of the device on two NPUs."""

import json
import os
import socket
import subprocess
import sys

import torch

SCRIPT = """
import json, sys
import torch, transformers

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
rows = (torch.arange(32)[:, None] + torch.arange(16)) % 32
data = [{"input_ids": row, "labels": row} for row in rows]
settings = transformers.TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=int(sys.argv[2]),
    gradient_accumulation_steps=2,
    max_steps=6,
    logging_steps=1,
    optim="sgd",
    learning_rate=0.5,
    disable_tqdm=True,
)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), settings, train_dataset=data, eval_dataset=data)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry] + [trainer.evaluate()["eval_loss"]]
backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
with open(f"{sys.argv[1]}/{settings.process_index}.json", "w") as file:
    json.dump({"device": str(trainer.model.device), "backend": backend, "losses": losses}, file)
torch.save(trainer.model.cpu().state_dict(), f"{sys.argv[1]}/{settings.process_index}.pt")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_devices_match_one_process(tmp_path):
    def run(*arguments, devices):
        settings = {"TORCH_NPU_DEVICE_COUNT": str(devices), "TORCH_NPU_CHECK": "error", "HF_HOME": str(tmp_path)}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr.decode()

    def outcome(name):
        return json.loads((tmp_path / f"{name}.json").read_text()), torch.load(tmp_path / f"{name}.pt")

    (tmp_path / "train.py").write_text(SCRIPT)
    run("train.py", "one", "8", devices=1)
    launch = ["-m", "accelerate.commands.accelerate_cli", "launch", f"--main_process_port={free_port()}"]
    run(*launch, "train.py", "two", "4", devices=2)

    expected, weights = outcome("one/0")
    assert expected["losses"][-1] < expected["losses"][0] - 0.1
    for rank in range(2):
        actual, own_weights = outcome(f"two/{rank}")
        assert (actual["device"], actual["backend"]) == (f"npu:{rank}", "hccl")
        torch.testing.assert_close(torch.tensor(actual["losses"]), torch.tensor(expected["losses"]))
        torch.testing.assert_close(own_weights, weights)
