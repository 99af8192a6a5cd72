import torch
from rule_cases import Case, ones, pair


def pack(dtype):
    torch.nn.utils.rnn.pack_padded_sequence(ones(3, 2, dtype=dtype), [3, 1])


CASES = [
    Case("double-cast", lambda: ones(4).to("npu", torch.float64), lambda: ones(4).double()),
    Case("double-cast", lambda: ones(4).float(), lambda: ones(4).to(torch.float64)),
    Case(
        "double-cast",
        lambda: ones(4, dtype=torch.float64).to(torch.float64, copy=True),
        lambda: torch.nn.Linear(2, 2).npu().double(),
    ),
    pair("packed-padding", pack, {"dtype": torch.float32}, {"dtype": torch.int64}),
]
