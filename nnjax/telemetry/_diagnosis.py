"""A program's findings, with a few lines on how it ran."""

import json
from dataclasses import asdict
from typing import Any

from nnjax._printable import printable
from nnjax.telemetry import _page
from nnjax.telemetry._findings import Finding, FindingRules
from nnjax.telemetry._tally import MOST_SITES, Site, Tally
from nnjax.telemetry.counts import format_bytes, format_seconds

JSON_VERSION = 1
_SHOWN = 8
_PROGRAMS = 3
_CODE_WIDTH = 90


class Diagnosis:
    """What is worth mending in the code that a scope saw. Print it, or show it in a notebook."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    @property
    def findings(self) -> list[Finding]:
        """The costliest first."""
        return FindingRules(self._tally).findings()

    def to_json(self) -> str:
        """The findings, the loop and each jitted program's memory, as one JSON object."""
        rules = FindingRules(self._tally)
        loop = None
        if step := rules.step:
            loop = {"program": step.name, "source": asdict(step.source), "steps": step.count}
            loop |= {"step_seconds": _step_seconds(rules, step)}
        programs = [
            {"name": site.name, "source": asdict(site.source), "runs": site.count}
            | {
                name: getattr(program, name)
                for name in ("peak_bytes", "argument_bytes", "result_bytes")
            }
            for site, program in self._programs()
        ]
        findings = [asdict(each) | {"code": each.source.code} for each in rules.findings()]
        whole = {"version": JSON_VERSION, "seconds": rules.seconds, "findings": findings}
        return json.dumps(whole | {"loop": loop, "programs": programs, "summary": self._summary()})

    def to_html(self) -> str:
        """A page that stands alone, with a timeline."""
        return _page.whole(self._repr_html_())

    def _repr_html_(self) -> str:
        return _page.fragment(self._headline(), self._summary(), self.findings, self._tally)

    def __repr__(self) -> str:
        findings = self.findings
        lines = [self._headline()]
        for n, each in enumerate(findings[:_SHOWN], 1):
            code = each.source.code
            code = code if len(code) <= _CODE_WIDTH else code[: _CODE_WIDTH - 3] + "..."
            lines += ["", f"{n}. {each.source}  {code}".rstrip()]
            lines += [f"   {text}" for text in (each.message, f"Cost: {each.cost}.", each.remedy)]
        if len(findings) > _SHOWN:
            lines += ["", f"The JSON and the page have {len(findings) - _SHOWN} more."]
        lines += ["", *(f"{name:<8}{text}" for name, text in self._summary().items())]
        return printable("\n".join(lines).rstrip())

    def _headline(self) -> str:
        if not self._tally.sites:
            return "Nothing was seen: JAX ran no computation in this process."
        if not (count := len(self.findings)):
            return "No findings."
        return "1 finding." if count == 1 else f"{count} findings, the costliest first."

    def _summary(self) -> dict[str, str]:
        tally = self._tally
        rules = FindingRules(self._tally)
        if not tally.sites:
            return {}
        compiles = [site for site in tally.sites.values() if site.kind == "compile"]
        count = sum(site.count for site in compiles)
        seconds = sum(site.seconds for site in compiles)
        noun = "compilation" if count == 1 else "compilations"
        compiling = f"{count:,} {noun} took {format_seconds(seconds)}"
        lines = {"run": f"{format_seconds(rules.seconds)}; {compiling}"}
        if step := rules.step:
            before = format_seconds(tally.functions[step].second_run - tally.started)
            lines["loop"] = (
                f"{step.count:,} steps of {step.name} at {step.source}, after {before} of set-up; "
                f"{format_seconds(_step_seconds(rules, step))} each"
            )
            lines["a step"] = self._each_step(rules)
        else:
            lines["loop"] = "no jitted function ran often enough to be a step"
        if programs := self._programs():
            lines["memory"] = "; ".join(
                f"{site.name} peaks at {format_bytes(program.peak_bytes)} (arguments "
                f"{format_bytes(program.argument_bytes)}, "
                f"results {format_bytes(program.result_bytes)})"
                for site, program in programs[:_PROGRAMS]
            )
        if tally.uncounted:
            lines["missed"] = f"{tally.uncounted:,} events, past {MOST_SITES:,} kinds and lines"
        return lines

    def _each_step(self, rules: FindingRules) -> str:
        def moved(kind: str) -> str:
            size = sum(site.bytes / site.visits for site in rules.looping(kind) if site.in_a_row)
            return format_bytes(size) if size else "nothing"

        text = f"uploads {moved('upload')}, and reads {moved('readback')} back"
        program = self._tally.functions[rules.step].program if rules.step else None
        if program and program._devices > 1:
            text += f"; {program._devices} devices exchange "
            text += format_bytes(sum(each.bytes for each in program.collectives)) + " each"
        return text

    def _programs(self) -> list[tuple[Site, Any]]:
        found = [(site, function.program) for site, function in self._tally.functions.items()]
        return sorted(found, key=lambda pair: -pair[1].peak_bytes)


def _step_seconds(rules: FindingRules, step: Site) -> float:
    """As the host started them, with whatever else ran between."""
    return rules.loop_seconds / (step.count - 2)
