"""The table that `memory_summary` prints. Its heading and row names are the chip's, since scripts search them."""

from collections.abc import Mapping

_WIDTH = 75
_COLUMNS = {"current": "Cur Usage", "peak": "Peak Usage", "allocated": "Tot Alloc", "freed": "Tot Freed"}
_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}


def _cell(value: int, is_bytes: bool) -> str:
    step, units = (1024, ["B", "KB", "MB", "GB", "TB", "PB"]) if is_bytes else (1000, ["", "K", "M", "G", "T"])
    while value >= 1_000_000 and len(units) > 1:
        value, units = value // step, units[1:]
    return f"{value:7d} {units[0]:<2}"


def _row(name: str, cells: list[str]) -> str:
    return " " + " | ".join([name.ljust(21), *(cell.ljust(10) for cell in cells)])


def summarize(stats: Mapping[str, int], index: int, abbreviated: bool) -> str:
    ooms, retries = f"NPU OOMs: {stats['num_ooms']}", f"npuMalloc retries: {stats['num_alloc_retries']}"
    lines = [
        "=" * _WIDTH,
        " " * 18 + f"PyTorch NPU memory summary, device ID {index}",
        "-" * _WIDTH,
        " " * 12 + ooms.ljust(24) + "|" + " " * 8 + retries,
        "=" * _WIDTH,
        _row(f"{'Metric':^21}", list(_COLUMNS.values())),
    ]
    for key, title in _ROWS.items():
        pools = {} if abbreviated else {f"{pool}_pool": f"from {pool} pool".rjust(21) for pool in ("large", "small")}
        lines.append("-" * _WIDTH)
        for pool, name in ({"all": title} | pools).items():
            lines.append(_row(name, [_cell(stats[f"{key}.{pool}.{field}"], "bytes" in key) for field in _COLUMNS]))
    lines.append("=" * _WIDTH)
    return "".join(f"|{line:<{_WIDTH}}|\n" for line in lines)
