"""The process that runs the sweep's entries. It writes a line before and after each, so a crash costs only one."""

import faulthandler
import json
import os
import random
import re
import sys
import time
import warnings

import numpy as np
import torch
from aten_cases import entries
from aten_compare import compare

import torch_npu  # noqa: F401

SECONDS_PER_ENTRY = 900  # only a hang takes this long


def jobs(settings):
    """Each entry in each dtype that the CPU has, or for the quick sample in one of them."""
    for entry in entries():
        dtypes = [name for name in settings["dtypes"] if entry.supports(getattr(torch, name))]
        if dtypes and not settings["full"]:
            dtypes = [random.Random(f"{settings['seed']} {entry.name}").choice(dtypes)]
        for dtype in dtypes:
            if re.search(settings["only"], f"{entry.suite} {entry.name} {dtype}"):
                yield entry, dtype


def check(entry, dtype, settings):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(settings["seed"])
    matches, label = [], "making the samples"
    try:
        for call in list(entry.calls(dtype, settings["samples"])):
            label = call.label
            matches.append(compare(call, dtype))
    except Exception as error:
        return {"outcome": "MISMATCH", "detail": f"{label}: {type(error).__name__}: {error}"}
    matches = [match for match in matches if match is not None]
    return {"outcome": max(matches).name if matches else "NO_REFERENCE", "calls": len(matches)}


def main():
    settings, done = json.loads(sys.argv[1]), int(sys.argv[2])
    # Kernels and their libraries print too, so the reports get a descriptor of their own.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    for entry, dtype in list(jobs(settings))[done:]:
        job = {"suite": entry.suite, "name": entry.name, "dtype": dtype}
        print(json.dumps(job), file=reports, flush=True)
        faulthandler.dump_traceback_later(SECONDS_PER_ENTRY, exit=True)
        start = time.process_time()
        result = check(entry, getattr(torch, dtype), settings)
        print(json.dumps(job | result | {"seconds": time.process_time() - start}), file=reports, flush=True)


if __name__ == "__main__":
    main()
