"""A recording as tables, for a terminal and for a notebook."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnjax._printable import printable
from nnjax.telemetry._events import TRANSFERS, Event
from nnjax.telemetry.counts import format_bytes
from nnjax.telemetry.sources import Source

if TYPE_CHECKING:
    from nnjax.telemetry._recording import Recording

_DETAILS = 3  # distinct shapes or names in a row
_CODE_WIDTH = 90


class _Line(NamedTuple):
    """What happened at one line of code: rows of what, how often, bytes and detail."""

    source: Source
    rows: list[tuple[str, str, str, str]]

    @property
    def code(self) -> str:
        code = self.source.code
        return code if len(code) <= _CODE_WIDTH else code[: _CODE_WIDTH - 3] + "..."


def as_text(seen: "Recording") -> str:
    """The totals, the events by source line, and the programs."""
    parts = ["\n".join(_totals(seen)), by_line(seen.events, seen.refused)]
    if seen.programs:
        parts.append("\n".join([*_aligned(_programs(seen), "<>>>>>><"), _STATIC_NOTE]))
    return printable("\n\n".join(filter(None, parts)))


def by_line(events: Iterable[Event], refused: Iterable[Event] = ()) -> str:
    """Each line of code, with its events below it."""
    lines = _lines(events, refused)
    rows = iter(_aligned([row for line in lines for row in line.rows], "<>><"))
    text = []
    for line in lines:
        text.append(f"{line.source}  {line.code}".rstrip())
        text += [f"    {next(rows)}" for _ in line.rows]
    return printable("\n".join(text))


def as_html(seen: "Recording") -> str:
    """The same content as `as_text`. Colours are left to the notebook, but for a warning."""

    def row(cells: Sequence[str], align: str, tag: str = "td") -> str:
        warn = ";color:#d9480f" if cells[0].startswith(("implicit", "refused")) else ""
        sides = ("left" if side == "<" else "right" for side in align)
        style = f"padding:2px 8px{warn}"
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="text-align:{side};{style}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
        )

    parts = ["<p>", "<br/>".join(map(html.escape, _totals(seen))), "</p><table>"]
    for line in _lines(seen.events, seen.refused):
        place, code = (html.escape(printable(str(x))) for x in (line.source, line.code))
        parts.append(f'<tr><th colspan="4" style="text-align:left">{place} <code>{code}</code>')
        parts += ["</th></tr>", *(row(cells, "<>><") for cells in line.rows)]
    parts.append("</table>")
    if seen.programs:
        head, *programs = _programs(seen)
        parts += ["<table>", row(head, "<>>>>>><", "th"), *(row(p, "<>>>>>><") for p in programs)]
        parts.append(f"</table><p>{html.escape(_STATIC_NOTE)}</p>")
    return "".join(parts)


def _totals(seen: "Recording") -> list[str]:
    def sized(count: int, size: int) -> str:
        return f"{count:,} ({format_bytes(size)})"

    live = " -> ".join(sized(*live) for live in (seen.live_before, seen.live_after) if live)
    return [
        f"uploads {sized(seen.uploads, seen.upload_bytes)}, "
        f"readbacks {sized(seen.readbacks, seen.readback_bytes)}, "
        f"copies {sized(seen.copies, seen.copy_bytes)}; implicit {seen.implicit:,}",
        f"syncs {seen.syncs:,}, compiles {seen.compiles:,}, executions {seen.executions:,}",
        f"allocations {sized(seen.allocations, seen.allocated_bytes)}; live buffers {live}",
    ]


def _lines(events: Iterable[Event], refused: Iterable[Event]) -> list[_Line]:
    groups: dict[Source, dict[tuple[str, str], list[Event]]] = {}
    for event, stopped in [*((e, False) for e in events), *((e, True) for e in refused)]:
        if event.kind not in TRANSFERS:
            what: str = event.kind
        elif stopped:
            what = f"refused {event.kind}"
        else:
            what = f"implicit {event.kind}" if event.implicit else f"explicit {event.kind}"
        cause = event.detail if event.kind == "compile" else ""  # each cause gets its own row
        groups.setdefault(event.source, {}).setdefault((what, cause), []).append(event)

    def row(what: str, group: list[Event]) -> tuple[str, str, str, str]:
        details = list(dict.fromkeys(event.detail for event in group))
        detail = ", ".join(details[:_DETAILS] + (["..."] if len(details) > _DETAILS else []))
        size = sum(event.bytes for event in group if event.kind in TRANSFERS)
        return what, f"{len(group):,} x", format_bytes(size) if size else "", detail

    return [
        _Line(source, [row(what, group) for (what, _), group in kinds.items()])
        for source, kinds in sorted(groups.items())
    ]


_STATIC_NOTE = (
    "* Static, for one run on one device: a loop's body counts once. The peak includes arguments."
)


def _programs(seen: "Recording") -> list[tuple[str, ...]]:
    head = ("program", "runs", "kernels*", "GEMMs*", "vendor*", "custom*", "peak*", "donation")
    return [head] + [
        (
            program.name,
            *(f"{n:,}" for n in (runs.executions, program.kernels, program.gemms)),
            *(f"{n:,}" for n in (program.vendor_gemms, sum(program.custom_kernels.values()))),
            format_bytes(program.peak_bytes),
            f"{runs.reused:,} of {runs.donated:,} reused" if runs.donated else "none",
        )
        for program, runs in seen.programs.items()
    ]


def _aligned(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=False)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def totals(events: Iterable[Event]) -> dict[str, int]:
    """Any stretch of events as a few numbers, for a benchmark's row or a lesson's step.

    `kernels` adds up those of each program that ran, in which a loop's body counts once.
    """
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for event in events:
        counts[event.kind] += 1
        sizes[event.kind] += event.bytes
        counts["kernel"] += event.program.kernels if event.program else 0
    kinds = ("upload", "readback", "sync", "compile", "execution", "kernel")
    return {f"{kind}s": counts[kind] for kind in kinds} | {
        f"{kind}_bytes": sizes[kind] for kind in kinds[:2]
    }
