"""Random programs of streams, events and copies, against reachability in the graph of their ordering."""

import random
from collections import Counter

import pytest
import torch

from torch_npu import check

SHAPE = (4, 6)
HOST = "host"


class Model:
    """Each step is a node that knows all its ancestors. No clocks, and no access is ever forgotten."""

    def __init__(self):
        self.last = {}  # of each stream and of the host
        self.ancestors = []
        self.accesses = []

    def step(self, actor, *after):
        parents = {self.last.get(actor), self.last.get(HOST), *after} - {None}
        self.ancestors.append(parents.union(*(self.ancestors[parent] for parent in parents)))
        self.last[actor] = len(self.ancestors) - 1
        return self.last[actor]

    def races(self, actor, *uses):
        """`uses` are sets of cells, each with whether it is written."""
        node = self.step(actor)
        found = any(
            cells & their_cells and (written or they_wrote) and other not in self.ancestors[node]
            for cells, written in uses
            for other, their_cells, they_wrote in self.accesses
        )
        self.accesses += [(node, *use) for use in uses]
        return found


def random_view(rng):
    def part(size):
        first = rng.randrange(size)
        return slice(first, rng.randint(first + 1, size), rng.randint(1, 3)) if rng.random() < 0.7 else slice(None)

    rows, columns, flat = part(SHAPE[0]), part(SHAPE[1]), part(SHAPE[0] * SHAPE[1])
    return rng.choice([lambda x: x[rows, columns], lambda x: x[rows, columns].t(), lambda x: x.view(-1)[flat]])


def cells_of(name, view):
    return {(name, cell) for cell in view(torch.arange(SHAPE[0] * SHAPE[1]).view(SHAPE)).flatten().tolist()}


def run_program(seed):
    """Whether each access raced, by the model and by the checker."""
    rng, model = random.Random(seed), Model()
    streams = [torch.npu.default_stream(), *(torch.npu.Stream() for _ in range(rng.randint(1, 3)))]
    events, recorded = [torch.npu.Event() for _ in range(3)], {}
    tensors = [torch.zeros(SHAPE).npu() for _ in range(rng.randint(1, 3))]
    pinned = torch.zeros(SHAPE).pin_memory()
    kept, verdicts = [], []  # nothing is freed, so no memory is reused

    def access(actor, call, *uses):
        before = sum(found.count for found in check.findings())
        kept.append(call())
        verdicts.append((model.races(actor, *uses), sum(found.count for found in check.findings()) > before))

    for _ in range(rng.randint(10, 50)):
        s, other, e = rng.randrange(len(streams)), rng.randrange(len(streams)), rng.randrange(len(events))
        t, row, view = rng.randrange(len(tensors)), rng.randrange(SHAPE[0]), random_view(rng)
        x, cells = view(tensors[t]), cells_of(t, view)
        on_device, on_host = (cells_of(name, lambda x, row=row: x[row]) for name in (t, HOST))
        with torch.npu.stream(streams[s]):
            match rng.choice("rrrwwwudRWeeEEssSyYDi"):
                case "r":
                    access(s, x.neg, (cells, False))
                case "w":
                    access(s, x.neg_, (cells, True))
                case "u" | "d" as direction:
                    sides = [(tensors[t][row], on_device), (pinned[row], on_host)]
                    (to, written), (source, read) = sides if direction == "u" else reversed(sides)
                    access(s, lambda to=to, source=source: to.copy_(source, True), (written, True), (read, False))
                case "R":
                    access(HOST, view(pinned).neg, (cells_of(HOST, view), False))
                case "W":
                    access(HOST, view(pinned).neg_, (cells_of(HOST, view), True))
                case "e":
                    events[e].record()
                    recorded[e] = model.step(s)
                case "E":
                    events[e].wait()
                    model.step(s, recorded.get(e))
                case "s":
                    streams[s].wait_stream(streams[other])
                    model.step(s, model.step(other))
                case "S":
                    streams[s].synchronize()
                    model.step(HOST, model.step(s))
                case "y" | "Y":
                    events[e].synchronize()
                    model.step(HOST, recorded.get(e))
                case "D" if rng.random() < 0.3:
                    torch.npu.synchronize()
                    model.step(HOST, *model.last.values())
                case "i":
                    access(s, tensors[t][row, 0].item, (cells_of(t, lambda x, row=row: x[row, 0]), False))
                    model.step(HOST, model.last[s])
    torch.npu.synchronize()
    return verdicts


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_the_checker_agrees_with_brute_force(first):
    seen = Counter()
    with check.mode("warn"):
        for seed in range(first, first + 200):
            check.clear()
            expected, found = zip(*run_program(seed) or [(False, False)], strict=True)
            assert found == expected, seed
            seen.update(expected)
    assert min(seen[True], seen[False]) > 300


def test_views_of_any_strides_and_dtypes_race_exactly_when_they_share_a_byte():
    rng, side, seen = random.Random(0), torch.npu.Stream(), Counter()
    memory, numbers = torch.zeros(4096, dtype=torch.uint8).npu(), torch.arange(4096)

    def draw():
        dtype, rank = rng.choice([torch.uint8, torch.int16, torch.int32]), rng.randint(0, 4)
        sizes, strides = [rng.randint(1, 4) for _ in range(rank)], [rng.randint(1, 30) for _ in range(rank)]
        offset, width = rng.randint(0, 40), dtype.itemsize
        places = numbers.as_strided([*sizes, width], [*(s * width for s in strides), 1], offset * width)
        return memory.view(dtype).as_strided(sizes, strides, offset), set(places.flatten().tolist())

    with check.mode("warn"):
        for _ in range(1500):
            (first, its_bytes), (second, other_bytes) = draw(), draw()
            check.clear()
            first.zero_()
            with torch.npu.stream(side):
                second.zero_()
            shared = bool(its_bytes & other_bytes)
            assert bool(check.findings()) == shared, (first.shape, first.stride(), second.shape, second.stride())
            seen[shared] += 1
    assert min(seen[True], seen[False]) > 300
