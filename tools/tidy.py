"""Runs clang-tidy over the C++ sources, without a build, and skips those already found clean."""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
KERNELS = SOURCES / "kernels" / "cpu"
EMULATION = ROOT / "tests" / "cuda_emulation"
CONFIG = ROOT / ".clang-tidy"
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")

FLAGS = ("-std=c++20", "-Icsrc", "-DTORCH_ASSERT_ONLY_METHOD_OPERATORS", "-DAT_PER_OPERATOR_HEADERS")
# CUDA sources are read as C++, as the simulated build reads them.
CUDA_FLAGS = ("-x", "c++", f"-I{EMULATION.relative_to(ROOT)}")
# The build compiles each kernel once per instruction set, and each one sees different code.
KERNEL_VARIANTS: dict[str, tuple[str, ...]] = {"kBaseline": ()}
if platform.machine() == "x86_64":
    KERNEL_VARIANTS["kAvx2"] = ("-mavx2", "-mfma", "-mf16c")
    KERNEL_VARIANTS["kAvx512"] = ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c")

# Parsing these takes longer than checking a file, so they are parsed once, as a module.
TORCH_HEADERS = ("ATen/core/Tensor.h", "ATen/core/dispatch/Dispatcher.h", "torch/library.h")

QUOTED_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Job:
    source: Path
    variant: str | None = None

    @property
    def flags(self) -> tuple[str, ...]:
        if self.source.suffix == ".cu":
            return (*FLAGS, *CUDA_FLAGS)
        if self.variant is None:
            return FLAGS
        return (*FLAGS, f"-DNPU_ISA={self.variant}", *KERNEL_VARIANTS[self.variant])

    @property
    def includes_torch(self) -> bool:
        return self.variant is None and self.source.suffix != ".cu" and not self.source.is_relative_to(EMULATION)

    def __str__(self) -> str:
        return relative(self.source) + (f" ({self.variant})" if self.variant else "")


def relative(path: Path) -> str:
    return os.path.relpath(path, ROOT)


def jobs_for(source: Path) -> list[Job]:
    return [Job(source, variant) for variant in KERNEL_VARIANTS] if source.is_relative_to(KERNELS) else [Job(source)]


def with_project_headers(source: Path) -> dict[Path, bytes]:
    """The contents of `source` and of all it includes in quotes, transitively and whatever the `#if` around it."""
    contents: dict[Path, bytes] = {}
    pending = [source]
    while pending:
        path = pending.pop()
        if path in contents or not path.is_file():
            continue
        contents[path] = path.read_bytes()
        for name in QUOTED_INCLUDE.findall(contents[path]):
            pending += [(directory / os.fsdecode(name)).resolve() for directory in (path.parent, SOURCES)]
    return contents


def module_flags(folder: Path) -> list[str]:
    """Defines a module of TORCH_HEADERS in `folder`. The first job that needs it builds it there."""
    header, module_map = folder / "torch_headers.h", folder / "torch_headers.modulemap"
    header.write_text("".join(f"#include <{name}>\n" for name in TORCH_HEADERS))
    module_map.write_text(f'module torch_headers [system] {{ header "{header.name}" export * }}\n')
    options = [f"-fmodule-map-file={module_map}", f"-fmodules-cache-path={folder}", "-include", str(header)]
    return ["-fmodules", "-fno-implicit-module-maps", *options]


class Checker:
    def __init__(self, scratch: Path) -> None:
        self._module_flags = module_flags(scratch)
        # Importing torch would take longer than a fully cached run.
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None or not CLANG_TIDY.is_file():
            raise SystemExit(f"torch and clang-tidy must both be installed for {sys.executable}")
        include = Path(torch.origin).with_name("include")
        directories = (include, include / "torch/csrc/api/include", sysconfig.get_path("include"))
        self._system_flags = [flag for directory in directories for flag in ("-isystem", str(directory))]
        self._versions = [
            subprocess.run([CLANG_TIDY, "--version"], capture_output=True, text=True, check=True).stdout,
            importlib.metadata.version("torch"),
            platform.machine(),
        ]
        self._cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_npu" / "tidy"
        self._cache.mkdir(parents=True, exist_ok=True)

    def _marker(self, job: Job) -> Path:
        """The file whose existence says that `job` is clean. No absolute path enters it, so checkouts share it."""
        files = sorted((relative(path), content) for path, content in with_project_headers(job.source).items())
        key = (self._versions, CONFIG.read_bytes(), str(job), job.flags, files)
        return self._cache / hashlib.sha256(repr(key).encode()).hexdigest()

    def is_known_clean(self, job: Job) -> bool:
        return self._marker(job).exists()

    def findings(self, job: Job) -> str:
        """Runs clang-tidy and returns its complaints, which are empty for a clean file."""
        marker = self._marker(job)
        command = [str(CLANG_TIDY), "--quiet", f"--config-file={CONFIG}", relative(job.source)]
        result = subprocess.run(
            [*command, "--", *job.flags, *self._system_flags, *(self._module_flags if job.includes_torch else [])],
            cwd=ROOT,
            capture_output=True,
            text=True,
            errors="replace",
        )
        # Diagnostics go to stdout. A clean run still counts the suppressed ones on stderr.
        if result.returncode != 0 or result.stdout.strip():
            return (result.stdout + result.stderr).strip() or f"clang-tidy exited with status {result.returncode}"
        # After an edit during the run, there is no telling which version was checked.
        if marker == self._marker(job):
            marker.touch()
        return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="the sources to check (default: all under csrc, and the emulation)"
    )
    files: list[Path] = parser.parse_args().files
    for file in files:
        if not file.is_file():
            parser.error(f"no such file: {file}")

    files = files or sorted([*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.cu"), *EMULATION.glob("*.cpp")])
    jobs = [job for source in files for job in jobs_for(source.resolve())]
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        checker = Checker(Path(scratch))
        stale = [job for job in jobs if not checker.is_known_clean(job)]
        for job, findings in zip(stale, pool.map(checker.findings, stale), strict=True):
            print(f"{job}:\n{findings}" if findings else f"{job}: clean", flush=True)
            failures += bool(findings)
    print(f"clang-tidy: {len(stale)} checked, {len(jobs) - len(stale)} cached, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
