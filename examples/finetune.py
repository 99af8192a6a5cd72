"""Fine-tunes a language model in bf16 on an NPU, with Ascend's fused operators patched into transformers."""

# torch and torch_npu gain these attributes at run time, and Function.apply has no annotations.
# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call, override"

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

import torch_npu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILY = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def rms_norm(self: Any, x: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]


def mlp(self: Any, x: torch.Tensor) -> torch.Tensor:
    return self.down_proj(torch_npu.npu_swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)))


def rotate(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(torch_npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (query, key))


@cache
def compressed_causal_mask() -> torch.Tensor:
    """Sparse modes 2 to 4 take this one mask for every length. True hides a key."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)


def attention(
    _module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Causal attention for rows without padding."""
    window = options.get("sliding_window")
    out = torch_npu.npu_fusion_attention(
        *(x.transpose(1, 2) for x in (query, key, value)),
        query.size(1),
        "BSND",
        atten_mask=compressed_causal_mask(),
        scale=options["scaling"],
        keep_prob=1 - options["dropout"],
        **({"sparse_mode": 4, "pre_tockens": window - 1, "next_tockens": 0} if window else {"sparse_mode": 3}),
    )
    return out[0], None


class GroupedMatmul(torch.autograd.Function):
    """Multiplies each expert's rows of x by its weight, [experts, out, in]. The operator has no gradient of its own."""

    @staticmethod
    def product(a: torch.Tensor, b: torch.Tensor, counts: torch.Tensor, group_type: int) -> torch.Tensor:
        return torch_npu.npu_grouped_matmul(
            [a], [b], group_list=counts, split_item=3, group_type=group_type, group_list_type=1
        )[0]

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight, counts)
        return GroupedMatmul.product(x, weight.mT, counts, group_type=0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight, counts = ctx.saved_tensors
        dx = GroupedMatmul.product(grad, weight, counts, group_type=0)
        return dx, GroupedMatmul.product(grad.T, x, counts, group_type=2), None


def experts(self: Any, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    rows, order = torch_npu.npu_moe_token_permute(x, chosen.int())
    counts = torch.bincount(chosen.flatten(), minlength=self.num_experts)
    rows = torch_npu.npu_swiglu(GroupedMatmul.apply(rows, self.gate_up_proj, counts))
    return torch_npu.npu_moe_token_unpermute(GroupedMatmul.apply(rows, self.down_proj, counts), order, probs=weights)


@contextmanager
def fused_operators(model: Any) -> Iterator[None]:
    """Replaces the forward functions of the model's norms, MLPs and experts, its rotary embedding and its attention."""
    AttentionInterface.register("npu_fusion", attention)
    replacements = {"RMSNorm": rms_norm, "MLP": mlp, "Experts": experts}
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys.modules[type(model).__module__], "apply_rotary_pos_emb", rotate))
        for kind in {type(module) for module in model.modules()}:
            for suffix, forward in replacements.items():
                if kind.__name__.endswith(suffix):
                    stack.enter_context(patch.object(kind, "forward", forward))
        stack.callback(setattr, model.config, "_attn_implementation", model.config._attn_implementation)
        model.config._attn_implementation = "npu_fusion"
        yield


class FusedAdamW(torch.optim.Optimizer):
    """torch.optim.AdamW's update and defaults, in one pass over each parameter."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                # The operator multiplies each power by its beta once more.
                powers = beta1 ** state["step"], beta2 ** state["step"]
                settings = group["lr"], group["weight_decay"], beta1, beta2, group["eps"]
                updated = parameter, state["exp_avg"], state["exp_avg_sq"]
                torch_npu.npu_apply_adam_w(*powers, *settings, parameter.grad, None, False, False, out=updated)
                state["step"] += 1


class Trainer:
    """Trains on the model's device: with the fused operators, or as stock PyTorch and transformers do."""

    def __init__(self, model: Any, lr: float, fused: bool) -> None:
        if fused and (model.config.model_type not in FAMILY or model.config.hidden_act != "silu"):
            raise ValueError(f"expected a SiLU model of type {', '.join(FAMILY)}, but got {model.config.model_type}")
        self.model, self.fused = model.train(), fused
        parameters = model.parameters()
        self.optimizer = FusedAdamW(parameters, lr) if fused else torch.optim.AdamW(parameters, lr, fused=True)

    def step(self, rows: torch.Tensor) -> torch.Tensor:
        """Learns to predict each token of `rows` from those before it, and returns the loss."""
        rows = rows.to(self.model.device)
        with fused_operators(self.model) if self.fused else nullcontext():
            logits = self.model(rows[:, :-1], use_cache=False).logits.flatten(0, 1)
        labels = rows[:, 1:].flatten()
        loss = (
            torch_npu.npu_cross_entropy_loss(logits, labels)[0]
            if self.fused
            else F.cross_entropy(logits.float(), labels)
        )
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach().float().reshape(())


def small_moe(vocabulary: int) -> Any:
    """An untrained Qwen3-MoE, with 2 of 8 experts for each token."""
    config = Qwen3MoeConfig(
        vocab_size=vocabulary,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=512,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def batches(tokenizer: Any, text: str, batch_size: int, length: int, seed: int) -> Iterator[torch.Tensor]:
    """Random windows of the text, [batch_size, length + 1]."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) <= length:
        raise ValueError(f"expected a text of more than {length} tokens, but got {len(tokens)}")
    windows, generator = tokens.unfold(0, length + 1, 1), torch.Generator().manual_seed(seed)
    while True:
        yield windows[torch.randint(len(windows), [batch_size], generator=generator)]


def language_reference() -> str:
    """A text that every Python has."""
    return "\n".join(topics.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a local folder")
    parser.add_argument("--moe", action="store_true", help="train a small new Qwen3-MoE with that model's tokenizer")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--lr", type=float, help="by default 2e-4, or 5e-4 with --moe")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unfused", action="store_true", help="leave transformers and the optimizer as they are")
    parser.add_argument("--save", type=Path, help="a folder for the result, which generate.py takes if it is dense")
    args = parser.parse_args()
    if args.lr is None:
        args.lr = 5e-4 if args.moe else 2e-4
    if not (min(args.steps, args.batch_size, args.length) > 0 and args.lr > 0):
        parser.error("expected --steps, --batch-size, --length and --lr above 0")
    return args


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    text = args.text.read_text(encoding="utf-8-sig") if args.text else language_reference()
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before the work
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = (
        small_moe(len(tokenizer))
        if args.moe
        else AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    )
    trainer = Trainer(model.to("npu"), args.lr, fused=not args.unfused)
    print(f"Training {model.num_parameters() / 1e6:.0f}M parameters on {torch.npu.get_device_name()}", flush=True)

    data = batches(tokenizer, text, args.batch_size, args.length, args.seed)
    for step in range(1, args.steps + 1):
        rows, start = next(data), time.perf_counter()
        loss = trainer.step(rows).item()
        speed = args.batch_size * args.length / (time.perf_counter() - start)
        print(f"step {step}/{args.steps}  loss {loss:.3f}  {speed:.0f} tokens a second", flush=True)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")
