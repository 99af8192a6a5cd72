"""Runs tests written for torch_npu, and counts passes, failures by cause, and skips.

Each file runs in a process and a scratch folder of its own. A crash or time-out fails the case that was running, and a
new process takes over the rest. A file that calls run_tests() or unittest.main() runs as a script, so that the
settings in its main block apply; any other runs under pytest. Exits with 1 if a case failed.
"""

import argparse
import ast
import contextlib
import faulthandler
import fnmatch
import gc
import importlib
import json
import os
import re
import runpy
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
WHOLE_FILE = "(file)"
AFRESH = "--as-worker"
POLL_SECONDS = 0.02
DETAIL_CHARACTERS = 4000

FORMAT_HELPERS = {"npu_format_cast", "npu_format_cast_", "get_npu_format", "empty_with_format", "get_storage_size"}
NOT_OPERATORS = {"npu", "testing", "utils", "Format", "_C", "__version__", "__file__"}


@dataclass
class Result:
    file: str
    case: str
    outcome: str
    cause: str = ""
    detail: str = ""
    seconds: float = 0.0
    ran: bool = True  # false if the file did not load, so that the case is known only from its source

    @property
    def name(self) -> str:
        return f"{Path(self.file).name}::{self.case}"


@dataclass
class Job:
    file: Path
    done: list[str] = field(default_factory=list)


# Reading a file without running it


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # running it reports the error


def dotted_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def calls_ascend_operator(tree: ast.Module) -> bool:
    matches = (re.match(r"(?:torch_npu|torch\.ops\.(?:npu|atb))\.(\w+)", name) for name in dotted_names(tree))
    return any(match and match[1] not in FORMAT_HELPERS | NOT_OPERATORS for match in matches)


def is_script(tree: ast.Module) -> bool:
    calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(call == "unittest.main" or call.rpartition(".")[2] == "run_tests" for call in calls)


def sets_environment_first(tree: ast.Module) -> bool:
    """Whether it sets variables for the import of torch, which a forked worker has behind it."""
    for statement in tree.body:
        names = list(dotted_names(ast.Module([statement], [])))
        if any(name.startswith("torch") for name in names):
            return False
        if "os.environ" in names:
            return True
    return False


def declared_cases(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[str]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from declared_cases(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            yield prefix + node.name


# The worker


def cause_of(error: BaseException) -> str:
    """The error's first line, without the numbers that would keep failures of one kind apart."""
    line = str(error).strip().partition("\n")[0][:160]
    return f"{type(error).__name__}: " + re.sub(r"(?<![\w.])-?\d+(\.\d*)?(e[-+]?\d+)?", "N", line)


class Channel:
    """The worker's record, a line of JSON at a time: first the cases to run, then the result of each."""

    def __init__(self, job: Job, only: set[str] | None, path: Path) -> None:
        self.job, self.only, self.path = job, only, path
        self.pending: list[str] | None = None
        self.since = time.monotonic()

    def wants(self, case: str) -> bool:
        return case not in self.job.done and (self.only is None or case in self.only)

    def announce(self, cases: Iterable[str]) -> None:
        self.pending = list(cases)
        self._send(self.pending)

    def report(self, case: str, outcome: str, cause: str = "", detail: str = "") -> None:
        seconds = round(time.monotonic() - self.since, 3)
        self._send(asdict(Result(str(self.job.file), case, outcome, cause, detail[-DETAIL_CHARACTERS:], seconds)))
        if self.pending and case in self.pending:
            self.pending.remove(case)

    def _send(self, message: object) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps(message) + "\n")
        self.since = time.monotonic()


def judge(error: BaseException) -> tuple[str, str, str]:
    if isinstance(error, unittest.SkipTest):
        return SKIPPED, str(error), ""
    return FAILED, cause_of(error), "".join(traceback.format_exception(error))


def case_name(test: unittest.TestCase) -> str:
    return f"{type(test).__name__}.{test._testMethodName}"


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


class UnittestReporter(unittest.TestResult):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self.channel = channel
        self.verdict: tuple[str, ...] = (PASSED,)

    def note(self, test: unittest.TestCase, *verdict: str) -> None:
        if isinstance(test, unittest.TestCase):
            self.verdict = self.verdict if self.verdict[0] == FAILED else verdict
            return
        # A fixture, described as in "setUpClass (module.Class)". A set-up decides for the cases that it kept back.
        fixture, _, owner = test.id().rstrip(")").partition(" (")
        prefix = owner.rpartition(".")[2] + "." if fixture.endswith("Class") else ""
        kept_back = [case for case in self.channel.pending or () if case.startswith(prefix)]
        for case in kept_back if fixture.startswith("setUp") else [prefix + fixture]:
            self.channel.report(case, *verdict)

    def stopTest(self, test: unittest.TestCase) -> None:
        self.channel.report(case_name(test), *self.verdict)
        self.verdict = (PASSED,)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.note(test, *judge(err[1]))

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if not hasattr(test, "test_case"):  # a skipped subtest leaves the others to decide
            self.note(test, SKIPPED, reason)

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self.note(test, FAILED, "unexpected success")


def run_as_script(channel: Channel) -> None:
    def run_cases(*_args: object, **_kwargs: object) -> NoReturn:
        found = flatten(unittest.defaultTestLoader.loadTestsFromModule(sys.modules["__main__"]))
        tests = {case_name(test): test for test in found if channel.wants(case_name(test))}
        channel.announce(tests)
        unittest.TestSuite(tests.values()).run(UnittestReporter(channel))
        sys.exit()

    vars(unittest)["main"] = run_cases
    runpy.run_path(str(channel.job.file), run_name="__main__")


class PytestReporter:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.verdict: tuple[str, ...] = (PASSED,)

    @staticmethod
    def case(nodeid: str) -> str:
        return nodeid.partition("::")[2].replace("::", ".")

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.channel.report(WHOLE_FILE, SKIPPED, report.longrepr[2].removeprefix("Skipped: "))

    def pytest_exception_interact(self, call: Any) -> None:
        if call.when == "collect":
            self.channel.report(WHOLE_FILE, *judge(call.excinfo.value.__cause__ or call.excinfo.value))
        elif self.verdict[0] != FAILED or not self.verdict[2]:
            self.verdict = judge(call.excinfo.value)

    def pytest_collection_finish(self, session: Any) -> None:
        session.items[:] = [item for item in session.items if self.channel.wants(self.case(item.nodeid))]
        if session.items or not self.channel.path.stat().st_size:
            self.channel.announce(self.case(item.nodeid) for item in session.items)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and self.verdict[0] != FAILED:
            self.verdict = (FAILED, "unexpected success", "")  # unless an exception follows
        elif report.skipped and not hasattr(report, "wasxfail"):
            self.verdict = (SKIPPED, report.longrepr[2].removeprefix("Skipped: "))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.channel.report(self.case(nodeid), *self.verdict)
        self.verdict = (PASSED,)


def run_under_pytest(channel: Channel) -> None:
    import pytest

    options = ["-q", "-s", "-p", "no:cacheprovider", "-o", "addopts=", "--tb=no"]
    pytest.main([*options, str(channel.job.file)], plugins=[PytestReporter(channel)])


def work(channel: Channel, output: Path) -> None:
    os.setpgid(0, 0)  # so that the processes a test starts can be ended with it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(output.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # on a time-out: say where, then die
    file = channel.job.file
    sys.argv, sys.path[0] = [str(file)], str(file.parent)
    try:
        (run_as_script if is_script(parse(file)) else run_under_pytest)(channel)
    except Exception as error:
        channel.report(WHOLE_FILE, *judge(error))


def work_afresh(file: str, done: list[str], only: list[str] | None, record: str, output: str) -> NoReturn:
    try:
        work(Channel(Job(Path(file), done), None if only is None else set(only), Path(record)), Path(output))
    finally:
        os._exit(0)


# The supervisor


class Worker:
    def __init__(self, job: Job, only: set[str] | None) -> None:
        self.job = job
        self.folder = tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True)
        self.record, self.output = Path(self.folder.name, ".record"), Path(self.folder.name, ".output")
        self.record.touch()
        self.output.touch()
        self.record_size = 0
        self.silence = 0.0  # counted in polls, so that time spent suspended is not held against a case
        self.timed_out = False
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                if sets_environment_first(parse(job.file)):
                    task = [
                        str(job.file),
                        job.done,
                        None if only is None else list(only),
                        str(self.record),
                        str(self.output),
                    ]
                    os.execv(sys.executable, [sys.executable, "-B", __file__, AFRESH, json.dumps(task)])
                work(Channel(job, only, self.record), self.output)
            finally:
                os._exit(0)

    def poll(self, timeout: float) -> str | None:
        """How the worker ended, or None while it runs."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid != 0:
            code = os.waitstatus_to_exitcode(status)
            if self.timed_out:
                return "time-out"
            return f"crash: {signal.strsignal(-code)}" if code < 0 else f"crash: exit status {code}"
        size = self.record.stat().st_size
        self.silence = self.silence + POLL_SECONDS if size == self.record_size or self.timed_out else 0.0
        self.record_size = size
        if self.silence > timeout:
            os.kill(self.pid, signal.SIGKILL if self.timed_out else signal.SIGUSR1)
            self.timed_out, self.silence = True, timeout - 1
        return None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.folder.cleanup()

    def results(self, ending: str) -> tuple[list[Result], bool]:
        """What the worker found, and whether it left cases for another."""
        messages = [json.loads(line) for line in self.record.read_text().split("\n")[:-1]]
        cases = next((message for message in messages if isinstance(message, list)), None)
        results = [Result(**message) for message in messages if isinstance(message, dict)]
        output = self.output.read_text(errors="replace").partition("\nExtension modules:")[0][-DETAIL_CHARACTERS:]
        file = str(self.job.file)
        if cases is None:
            whole = results[0] if results else Result(file, WHOLE_FILE, FAILED, ending, output)
            declared = dict.fromkeys(declared_cases(parse(self.job.file))) or [WHOLE_FILE]
            left = [case for case in declared if case not in self.job.done]
            return [Result(file, case, whole.outcome, whole.cause, whole.detail, ran=False) for case in left], False
        reported = {result.case for result in results}
        left = [case for case in cases if case not in reported]
        if left or ending != "crash: exit status 0":
            results.append(Result(file, left[0] if left else WHOLE_FILE, FAILED, ending, output))
        return results, len(left) > 1


def run(selection: dict[Path, set[str] | None], jobs: int, timeout: float) -> Iterator[list[Result]]:
    """Runs the given cases of each file, or all for None, and yields the results of one worker at a time."""
    # Importing takes seconds and forking does not. A child can use the device only because this process never does.
    importlib.import_module("torch_npu")
    gc.freeze()
    queue = deque(map(Job, selection))
    workers: list[Worker] = []
    try:
        while queue or workers:
            while queue and len(workers) < jobs:
                job = queue.popleft()
                workers.append(Worker(job, selection[job.file]))
            time.sleep(POLL_SECONDS)
            for worker in workers.copy():
                if (ending := worker.poll(timeout)) is None:
                    continue
                results, unfinished = worker.results(ending)
                workers.remove(worker)
                worker.close()
                if unfinished:
                    queue.appendleft(Job(worker.job.file, worker.job.done + [result.case for result in results]))
                yield results
    finally:
        for worker in workers:
            worker.close()


# Reports


def read_report(path: Path) -> list[Result]:
    return [Result(**entry) for entry in json.loads(path.read_text())]


def write_report(path: Path, results: list[Result]) -> None:
    path.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")


def read_set_aside(path: Path) -> dict[str, str]:
    lines = (line.partition("#") for line in path.read_text().splitlines())
    return {pattern.strip(): reason.strip() for pattern, _, reason in lines if pattern.strip()}


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def summarise(results: list[Result], set_aside: dict[str, str], names_shown: int | None) -> int:
    """Prints the counts, and returns that of the failures."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        reason = next((why for pattern, why in set_aside.items() if fnmatch.fnmatchcase(result.name, pattern)), None)
        if reason is None or result.outcome == SKIPPED:
            groups[result.outcome][result.cause].append(result.name)
        else:
            groups["set aside"][reason].append(result.name)
    counts = Counter({outcome: sum(map(len, causes.values())) for outcome, causes in groups.items()})
    for outcome, shown in ((SKIPPED, 0 if names_shown else None), ("set aside", None), (FAILED, names_shown)):
        if counts[outcome]:
            print(f"\n{outcome.capitalize()}, by cause")
        for cause, names in sorted(groups[outcome].items(), key=lambda group: (-len(group[1]), group[0])):
            print(f"{len(names):6}  {printable(cause)}")
            for name in names[:shown]:
                print(f"{'':10}{printable(name)}")
    applicable = counts[PASSED] + counts[FAILED]
    share = f" ({1000 * counts[PASSED] // applicable / 10}%)" if applicable else ""
    print(
        f"\n{len({result.file for result in results})} files: {counts[PASSED]} of {applicable} cases passed{share}, "
        f"{counts[FAILED]} failed, {counts[SKIPPED]} skipped, {counts['set aside']} set aside"
    )
    return counts[FAILED]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, but got {text}")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("paths", type=Path, nargs="*", metavar="PATH", help="a test file, or a folder to search for test_*.py")
    add("--aten-only", action="store_true", help="only files that call no Ascend operator but the format helpers")
    add("--devices", type=positive, default=2, help="the number of npu devices (default 2)")
    add("-j", "--jobs", type=positive, default=1, help="files to run at a time (default 1)")
    add("--timeout", type=positive, default=300, metavar="SECONDS", help="for each case (default 300)")
    add("--report", type=Path, metavar="JSON", help="write every result here; with no PATH, summarise this report")
    add("--rerun", action="store_true", help="update the report: run its failures within any PATH, and files it lacks")
    add("--set-aside", type=Path, metavar="FILE", help="lines of 'file.py::Class.case  # reason', with wildcards")
    add("-v", "--verbose", action="store_true", help="name every case that did not pass")
    return parser


def find_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = [path] if path.is_file() else sorted(path.rglob("test_*.py"))
        if not found:
            raise ValueError(f"{path} is neither a file nor a folder with a test_*.py")
        files += [file.resolve() for file in found]
    return files


def select_for_rerun(results: list[Result], files: list[Path]) -> dict[Path, set[str] | None]:
    known = {Path(result.file) for result in results}
    failures = defaultdict(list)
    for result in results:
        if result.outcome == FAILED and (not files or Path(result.file) in files):
            failures[Path(result.file)].append(result)
    # A failure that belongs to no single case takes the whole file to reproduce.
    by_itself = re.compile(r"(?!\(file\)$|(\w+\.)?tearDown(Class|Module)$)")
    selection: dict[Path, set[str] | None] = {file: None for file in files if file not in known}
    for file, failed in failures.items():
        singly = all(each.ran and by_itself.match(each.case) for each in failed)
        selection[file] = {each.case for each in failed} if singly else None
    return selection


def main() -> int:
    if sys.argv[1:2] == [AFRESH]:
        work_afresh(*json.loads(sys.argv[2]))
    parser = command_line()
    options = parser.parse_args()
    if not options.report and (options.rerun or not options.paths):
        parser.error("--rerun needs --report" if options.rerun else "give a PATH or --report")
    try:
        files = find_files(options.paths)
        results = read_report(options.report) if options.rerun or not files else []
        set_aside = read_set_aside(options.set_aside) if options.set_aside else {}
        if options.report:
            options.report.touch()
    except (OSError, ValueError, TypeError) as error:
        parser.error(str(error))
    selection = select_for_rerun(results, files) if options.rerun else dict.fromkeys(files)
    if options.aten_only:
        selection = {file: cases for file, cases in selection.items() if not calls_ascend_operator(parse(file))}
    if files and not selection and not options.rerun:
        parser.error("every file calls an Ascend operator")

    os.environ["TORCH_NPU_DEVICE_COUNT"] = str(options.devices)
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end the workers and keep the results so far
    replaced: set[str] = set()
    try:
        for batch in run(selection, options.jobs, options.timeout) if selection else ():
            if not batch:
                continue
            file, cases = batch[0].file, {result.case for result in batch}
            whole = selection[Path(file)] is None and file not in replaced
            replaced.add(file)
            results = [old for old in results if old.file != file or not (whole or old.case in cases)] + batch
            tally = Counter(result.outcome for result in batch)
            print(f"{printable(Path(file).name)}: " + ", ".join(f"{n} {outcome}" for outcome, n in tally.items()))
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted. --rerun with the same arguments runs the files that had not started.", file=sys.stderr)
        return 130
    finally:
        results.sort(key=lambda result: (result.file, result.case))
        if options.report and selection:
            write_report(options.report, results)
    return 1 if summarise(results, set_aside, None if options.verbose else 3) else 0


if __name__ == "__main__":
    sys.exit(main())
