"""Programs written as an Ascend user would write them. Each runs by itself; the benchmarks import some."""
