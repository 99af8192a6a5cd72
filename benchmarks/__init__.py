"""Side-by-side timings of the npu kernels and their peers. Run `python -m benchmarks` from the repository root."""
