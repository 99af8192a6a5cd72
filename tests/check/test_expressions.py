"""The language of rules, against Python's own."""

import json
import random

import pytest

from torch_npu import _C

UNKNOWN = "<unknown>"
NAMES = {"sizes": [3, 0, -7, 12], "n": -5, "big": 2**62, "missing": None, "text": "bsh"}

# Loaded rules stay, so they get a process of their own.
PROGRAM = """
    import json, torch, torch_npu

    expressions, names = json.load(open("input.json"))
    rules = "".join(f"[{i}]\\nproblem: <<{{{text}}}>>\\n" for i, text in enumerate(expressions))
    torch_npu._C._load_rules("test", "[defaults]\\nkind: slow\\noperators: t::f\\n[let]\\nn: n\\nm: n * 2\\n" + rules)
    library = torch.library.Library("t", "DEF")
    library.define("f(Tensor x, int[] sizes, int n, int big, int? missing, str text) -> ()")
    library.impl("f", lambda *arguments: None, "CPU")
    torch.ops.t.f(torch.zeros(2, 3, 4, dtype=torch.half).npu().mT, **names)
    found = {each.rule: each.message.partition("<<")[2].rpartition(">>")[0] for each in torch_npu.check.findings()}
    print(json.dumps([found.get(str(i)) for i in range(len(expressions))]))
"""

KNOWN = {
    "x.shape": "[2, 4, 3]",
    "(x.stride, x.ndim, x.numel, x.itemsize, x.format)": "[[12, 1, 4], 3, 24, 2, 2]",
    "(x.dtype, x.dtype == half, x.dtype == 5, x.dtype in (float32, bfloat16))": "[float16, True, True, False]",
    "(x.contiguous, x.transposed, x.private, x.on_host, x.sparse)": "[False, True, False, False, False]",
    "(m, ceil_div(7, 2), ceil_div(n, 2), prod(x.shape[:-1]), index(sizes, -7))": "[-10, 4, -2, 8, 2]",
    "diffs((2, 5, 9)) + range(2)": "[2, 3, 4, 0, 1]",
    "(upper(text), 'sh' in text, text[0], 1e-3 < 0.5, 7 / 2)": "[BSH, True, b, True, 3.5]",
    "(given(absent, n), given(absent), missing is None, n is not None)": "[-5, None, True, True]",
    "(7.5 // 2, 2.5 % 1, -2.5 % 1, grad_enabled(), in_backward())": "[3, 0.5, 0.5, True, False]",
    "missing.shape": UNKNOWN,
    "missing < 1": UNKNOWN,
    "sizes[4]": UNKNOWN,
    "n // 0": UNKNOWN,
    "big * 2": UNKNOWN,
    "min(sizes[:0])": UNKNOWN,
    "not missing.ndim": UNKNOWN,
    "missing.ndim > 1 or n > 0": UNKNOWN,
    "missing.ndim > 1 or n < 0": "True",
    "missing.ndim > 1 and n > 0": "False",
    "all(12 // s > 0 for s in sizes)": "False",
    "all(12 // s != 0 for s in sizes)": UNKNOWN,
    "absent + 1": None,
}


def number(rng, depth):
    if depth == 0:
        return rng.choice(["n", "0", "1", "2", "3", "17", "len(sizes)", "sizes[-1]", "sizes[2]"])
    a, b, c = (number(rng, rng.randrange(depth)) for _ in range(3))
    items = f"sizes[{rng.choice(['', a])}:{rng.choice(['', b])}]"
    forms = [f"{a} {sign} {b}" for sign in ("+", "-", "*")] + [f"{a} {sign} (({b}) or 4)" for sign in ("//", "%")]
    forms += [f"-{a}", f"({a})", f"abs({a})", f"min({a}, {b})", f"max({a}, {b}) ** 2", f"sum({items} + [{c}])"]
    forms += [f"({a} if {truth(rng, depth - 1)} else {b})", f"sum(s * {a} for s in {items} if s < {c})"]
    return rng.choice(forms)


def truth(rng, depth):
    a, b, c = (number(rng, depth) for _ in range(3))
    compare = lambda: rng.choice(["<", "<=", "==", "!=", ">", ">="])  # noqa: E731
    forms = [f"{a} {compare()} {b}", f"{a} {compare()} {b} {compare()} {c}", f"{a} in sizes", f"{a} not in ({b}, {c})"]
    forms += [f"{rng.choice(['any', 'all'])}(s {compare()} {a} for s in sizes)", f"({a}, {b}) == ({c}, {b})"]
    if depth > 0:
        p, q = truth(rng, depth - 1), truth(rng, depth - 1)
        forms += [f"{p} and {q}", f"{p} or not {q}", f"not {p} and {q} or {p}"]
    return rng.choice(forms)


def test_values(run_python, tmp_path):
    rng = random.Random(0)
    drawn = [rng.choice([number, truth])(rng, 3) for _ in range(500)]
    expected = KNOWN | {text: str(eval(text, dict(NAMES))) for text in drawn}
    (tmp_path / "input.json").write_text(json.dumps([list(expected), NAMES]))
    assert dict(zip(expected, json.loads(run_python(PROGRAM)), strict=True)) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("kind: slow", "bad:1: expected a heading"),
        ("[a]\n\n# note\nkind: sluggish", "bad:4: expected a kind"),
        ("[a]\nchips: 910A", "bad:2: expected 910B"),
        ("[a]\nrequires: 1", "bad:2: expected a field"),
        ("[a]\ncolumns: kind | source\n| slow", "bad:3: expected a cell"),
    ],
)
def test_a_malformed_file(text, complaint):
    with pytest.raises((ValueError, RuntimeError), match=complaint):
        _C._load_rules("bad", text)
