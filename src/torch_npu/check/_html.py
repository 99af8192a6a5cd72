"""The report as one page, which runs no script and loads nothing. All that comes from the program is `escaped`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_npu.check._chart import as_svg, escaped, name_of_band, shows_capacity
from torch_npu.check._findings import ABOUT_ASSUMPTIONS, Finding, by_line, split, totals
from torch_npu.check._memory import Memory, Origin
from torch_npu.check._report import NO_VALUES, NOT_COUNTED, Report, Table, peak_of
from torch_npu.check._text import counted, place, size, source
from torch_npu.version import __version__

_ROWS = 20


def _line(file: str, line: int, tag: str = "") -> str:
    return f'<span class="place">{escaped(place(file, line))}</span>{tag} <code>{escaped(source(file, line))}</code>'


def _swatch(used: Memory, origin: Origin | None) -> str:
    bands = used.timeline.origins
    band = origin and origin.within(bands)
    return f'<i class="swatch {f"c{bands.index(band)}" if band in bands else "other"}"></i>'


def _verdict(report: Report) -> Iterator[str]:
    verdict = report.verdict
    style = {True: "good", False: "bad", None: "unsure"}[verdict.fits]
    yield f'<section class="verdict {style}"><h2>{escaped(verdict.headline)}</h2>'
    yield from (f"<p>{escaped(detail)}</p>" for detail in [*verdict.details, report.ending] if detail)
    for used in report.memory:
        share = 100 * used.peak_bytes / used.capacity_bytes
        yield f'<p class="peak">Peak on npu:{used.device}: <b>{peak_of(used)}</b></p>'
        yield f'<div class="meter"><div style="width:{share:.2f}%"></div></div>'
    if report.memory:
        yield f'<p class="aside">{escaped(NOT_COUNTED)}</p>'
    yield "</section>"


def _timeline(used: Memory) -> Iterator[str]:
    timeline = used.timeline
    if not timeline.samples:
        return
    caption = f"The run's {counted(timeline.allocations, 'allocation')}, in order."
    if timeline.allocations_per_sample > 1:
        caption += f" Each step is the highest moment of {timeline.allocations_per_sample}."
    if not shows_capacity(used):
        caption += f" The capacity, {size(used.capacity_bytes)}, is above the chart."
    yield f"<h2>Memory on npu:{used.device}</h2>"
    yield f'<figure>{as_svg(used)}<figcaption class="aside">{escaped(caption)}</figcaption></figure><ul class="legend">'
    if any(sample.bytes - sum(sample.bytes_by_origin) > used.peak_bytes / 500 for sample in timeline.samples):
        yield f"<li>{_swatch(used, None)}other lines</li>"
    for origin in reversed(timeline.origins):
        yield f"<li>{_swatch(used, origin)}{escaped(name_of_band(timeline, origin))}</li>"
    yield "</ul>"


def _allocations(used: Memory) -> Iterator[str]:
    table = Table.of(used, _ROWS)
    if not table.total_bytes:
        return
    row = '<tr class="{}"><td>{}</td><td>{}</td><td data-unit="blocks">{}</td><td class="line">{}{}</td></tr>'.format
    yield f"<h2>Largest live allocations {table.moment}</h2><table>"
    yield '<thead><tr><th>Size</th><th>Share</th><th>Blocks</th><th class="line">Line</th></tr></thead><tbody>'
    for each in table.rows:
        origin, parts = each.origin, table.parts_of(each)
        # A line that the chart has split into libraries' lines altogether has no colour of its own.
        is_split = origin not in used.timeline.origins and any(part.origin in used.timeline.origins for part in parts)
        tag = ' <span class="tag">backward</span>' if origin.backward else ""
        yield row("", *table.figures(each), "" if is_split else _swatch(used, origin), _line(*origin.innermost, tag))
        for part in parts:
            yield row("part", *table.figures(part), _swatch(used, part.origin), _line(*part.origin.innermost))
    if table.rest:
        yield row("", *table.figures(*table.rest), _swatch(used, None), counted(len(table.rest), "other line"))
    yield "</tbody></table>"


def _findings(ordered: Sequence[Finding]) -> Iterator[str]:
    for file, line, group in by_line(ordered):
        yield f"<article><div>{_line(file, line)}</div>"
        for found in group:
            kind = f'<span class="tag{" bad" if found.is_error else ""}">{escaped(found.kind)}</span>'
            rule = f'<span class="aside">{escaped(found.rule)}, {counted(found.count, "call")}</span>'
            yield f"<p>{kind} {rule}<br>{escaped(found.message)}</p>"
        yield "</article>"


def _body(report: Report) -> Iterator[str]:
    yield f"<header><h1>{escaped(report.title)}</h1><code>{escaped(shlex.join(report.program))}</code></header>"
    if report.dry_run:
        yield f'<p class="banner"><b>Dry run.</b> {escaped(NO_VALUES)}</p>'
    yield from _verdict(report)
    fullest = report.fullest
    if fullest is not None:
        yield from (*_timeline(fullest), *_allocations(fullest))
    for used in report.memory:
        if used is not fullest:
            remark = ", and out of memory" if used.out_of_memory else ""
            yield f"<details><summary>npu:{used.device}: {peak_of(used)}{remark}</summary>"
            yield from (*_timeline(used), *_allocations(used), "</details>")
    found, assumed = split(report.findings)
    yield f'<h2>Findings</h2><p class="aside">{totals(found) if found else "None."}</p>'
    yield from _findings(found)
    if assumed:
        yield f'<h2>Assumptions</h2><p class="aside">{escaped(ABOUT_ASSUMPTIONS)}</p>'
        yield from _findings(assumed)
    yield f'<footer class="aside">torch_npu {escaped(__version__)}</footer>'


def as_html(report: Report) -> str:
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    head = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escaped(shlex.join(report.program))}: {escaped(report.verdict.headline)}</title>",
        f"<style>\n{style}</style></head><body><main>",
    ]
    return "\n".join([*head, *_body(report), "</main></body></html>"])
