"""The timeline of a device's memory, as inline SVG.

Only the bands are stretched to the page. Lines and labels are placed by percentages, and keep their size on a phone.
"""

import html
import itertools
from collections.abc import Iterator, Sequence

from torch_npu.check._memory import Memory, Origin, Timeline
from torch_npu.check._report import describe
from torch_npu.check._text import printable, size

# A peak below this share of the capacity gets a scale of its own, or its bands would be too thin to read.
_LEAST_SHARE = 0.4
_HEADROOM = 1.12


def escaped(text: str) -> str:
    return html.escape(printable(text))


def shows_capacity(used: Memory) -> bool:
    return used.peak_bytes >= _LEAST_SHARE * used.capacity_bytes


def name_of_band(timeline: Timeline, origin: Origin) -> str:
    is_split = any(other != origin and other.own == origin for other in timeline.origins)
    return describe(origin) + (", the rest" if is_split else "")


def _ticks(highest: float) -> range:
    """At most five round numbers after 0."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return range(0, int(highest) + 1, next(step for step in steps if highest / step < 6))


def _band(timeline: Timeline, heights: Sequence[int], top: float, style: str, name: str) -> str:
    """From the floor up to `heights`. A sample is one unit wide, but for the last, whose stretch may be unfinished."""
    end = timeline.allocations / timeline.allocations_per_sample
    steps = (f"V{100 - 100 * height / top:.2f}H{min(number, end):g}" for number, height in enumerate(heights, 1))
    return f'<path class="{style}" d="M0 100{"".join(steps)}V100Z"><title>{escaped(name)}</title></path>'


def _bands(timeline: Timeline, top: float) -> Iterator[str]:
    """The tallest first, each in front of the one before, so that no seam shows between them."""
    width = timeline.allocations / timeline.allocations_per_sample
    yield f'<svg viewBox="0 0 {width:g} 100" preserveAspectRatio="none">'
    yield _band(timeline, [sample.bytes for sample in timeline.samples], top, "other", "other lines")
    for number, origin in reversed(list(enumerate(timeline.origins))):
        heights = [sum(sample.bytes_by_origin[: number + 1]) for sample in timeline.samples]
        yield _band(timeline, heights, top, f"c{number}", name_of_band(timeline, origin))
    yield "</svg>"


def _level(y: float, style: str) -> str:
    return f'<line class="{style}" x1="0" x2="100%" y1="{y:.2f}%" y2="{y:.2f}%"/>'


def _label(x: float, y: float, text: str, style: str, dx: int = 0, dy: int = 0) -> str:
    return f'<text class="{style}" x="{x:.2f}%" y="{y:.2f}%" dx="{dx}" dy="{dy}">{text}</text>'


def _axes(timeline: Timeline, top: float) -> Iterator[str]:
    power = min(max((int(top / 4).bit_length() - 1) // 10, 0), 3)
    for tick in _ticks(top / 1024**power):
        y = 100 - 100 * tick * 1024**power / top
        yield _level(y, "grid")
        yield _label(0, y, f"{tick} {('B', 'KiB', 'MiB', 'GiB')[power]}" if tick else "0", "tick end", dx=-6, dy=4)
    for tick in _ticks(timeline.allocations):
        text = f"{tick / 1e6:g}M" if tick >= 10**6 else f"{tick / 1e3:g}k" if tick >= 10**3 else str(tick)
        yield _label(100 * tick / timeline.allocations, 100, text, "tick middle", dy=18)


def _marks(used: Memory, top: float) -> Iterator[str]:
    timeline = used.timeline
    number, peak = max(enumerate(timeline.samples), key=lambda each: each[1].bytes)
    first = number * timeline.allocations_per_sample
    x = 50 * (first + min(first + timeline.allocations_per_sample, timeline.allocations)) / timeline.allocations
    y = 100 - 100 * peak.bytes / top
    side, dx = ("end", -8) if x > 50 else ("start", 8)
    is_crowded = False
    if shows_capacity(used):
        level = 100 - 100 * used.capacity_bytes / top
        is_crowded = y - level < 9
        yield _level(level, "capacity")
        yield _label(0, level, f"capacity {size(used.capacity_bytes)}", "note start", dx=4, dy=-7)
    if (failure := used.out_of_memory) is not None:
        at = 100 * failure.allocation / timeline.allocations
        yield f'<line class="failure" x1="{at:.2f}%" x2="{at:.2f}%" y1="0" y2="100%"/>'
        text = f"out of memory: +{size(failure.requested_bytes)}"
        yield _label(at, 0, text, f"note failure {'end' if at > 60 else 'start' if at < 40 else 'middle'}", dy=-6)
    yield f'<circle class="peak" cx="{x:.2f}%" cy="{y:.2f}%" r="4"/>'
    yield _label(x, y, f"peak {size(used.peak_bytes)}", f"note {side}", dx=dx, dy=20 if is_crowded else -7)


def as_svg(used: Memory) -> str:
    """Needs at least one allocation."""
    top = _HEADROOM * (used.capacity_bytes if shows_capacity(used) else used.peak_bytes)
    parts = [*_axes(used.timeline, top), *_bands(used.timeline, top), *_marks(used, top)]
    summary = f"Memory allocated on npu:{used.device} over the run, with a peak of {size(used.peak_bytes)}"
    return f'<div class="chart"><svg role="img" aria-label="{summary}">{"".join(parts)}</svg></div>'
