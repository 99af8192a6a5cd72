"""The entries that do not match the CPU, and why. The sweep counts them as mismatches."""

HALF = ("float16", "bfloat16")
ALL = ("float32", *HALF)

DOUBLE_CAST = "As on the chip, a conversion to float64 that names no device gives float32."
CHUNKED_LOSS = (
    "By default PyTorch accumulates this loss in fp32 on the CPU and CUDA only, and in the input's dtype on other "
    "devices. LinearCrossEntropyOptions(acc_dtype=torch.float32) asks for fp32."
)
UNLUCKY_ROUNDING = (
    "Our attention kernel rounds in another order. Over the entry's samples its gradients are about as accurate as the "
    "CPU's, but in one sample their error is more than twice as large."
)

# (suite, entry, dtypes, reason)
EXCEPTIONS = [
    ("OpInfo", "double", ALL, DOUBLE_CAST),
    ("OpInfo", "to", ALL, DOUBLE_CAST),
    ("OpInfo", "nn.functional.linear_cross_entropy.chunked", HALF, CHUNKED_LOSS),
    ("OpInfo", "nn.functional.linear_cross_entropy.chunked_none", HALF, CHUNKED_LOSS),
    ("module_db", "nn.LinearCrossEntropyLoss", HALF, CHUNKED_LOSS),
    ("module_db", "nn.Transformer", ("float32",), UNLUCKY_ROUNDING),
    ("module_db", "nn.TransformerDecoderLayer", ("float16",), UNLUCKY_ROUNDING),
]


def reason_for(suite, name, dtype):
    return next((row[3] for row in EXCEPTIONS if row[:2] == (suite, name) and dtype in row[2]), None)
