"""How sizes, paths and source lines are written in every report."""

import linecache
import os
import re


def size(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 4)
    return f"{count / 1024**power:.2f} {'KMGT'[power - 1]}iB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def short_path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def place(file: str, line: int) -> str:
    """An installed file is named from its package on. Line 0 stands for no line."""
    name = re.sub(r"(.*/|^)(site|dist)-packages/", "", short_path(file))
    return f"{name}:{line}" if line else name


def source(file: str, line: int) -> str:
    """Empty if the file is gone or cannot be decoded."""
    # The bindings spell out the bytes of a name that are not UTF-8.
    name = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), file)
    try:
        return linecache.getline(name, line).strip()
    except (SyntaxError, ValueError):
        return ""


def quoted(file: str, line: int) -> str:
    return f"{place(file, line)}: {text}" if (text := source(file, line)) else place(file, line)


def printable(text: str) -> str:
    """File names, source lines and arguments must not be able to steer a terminal, or reorder the text around them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
