"""The loss curve as SVG. Importing a plotting library would add a tenth to a `quick` run."""

import math
from typing import Any

_WIDTH, _HEIGHT = 720, 400
_LEFT = 64
_RIGHT = 690
_TOP = 44
_BOTTOM = 348
_SERIES = {
    "loss": ("training batch", "#2b6cb0"),
    "val_loss": ("held-out sample", "#c05621"),
}


def drawable(history: Any) -> list[dict[str, Any]]:
    """The rows of a stored history that are whole. A damaged curve is no reason to lose a run."""

    def is_whole(row: Any) -> bool:
        if not (isinstance(row, dict) and type(row.get("step")) is int and len(row) > 1):
            return False
        losses = [row[name] for name in row if name != "step"]
        finite = all(isinstance(loss, float) and abs(loss) < 1e39 for loss in losses)
        return finite and 0 <= row["step"] < 2**31 and row.keys() <= {"step", *_SERIES}

    return list(filter(is_whole, history)) if isinstance(history, list) else []


def loss_plot(history: list[dict[str, Any]], unit: str = "nats per token") -> str:
    """Each row's `loss`, and its `val_loss` where it has one, against its `step`."""
    losses = [row[name] for row in history for name in _SERIES if name in row]
    xs = _ticks(0, max(history[-1]["step"], 5))
    ys = _ticks(min(losses), max(losses))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / xs[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - ys[0]) / (ys[-1] - ys[0]), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#333">',
        "<title>Loss by training step</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<text x="{_LEFT}" y="26" font-size="15">Loss, in {unit}</text>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 12}" text-anchor="middle">step</text>',
    ]
    for tick in ys:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e2e2e2"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    for tick in xs:
        parts.append(f'<path d="M{x(tick)} {_BOTTOM}v5" stroke="#888"/>')
        parts.append(
            f'<text x="{x(tick)}" y="{_BOTTOM + 20}" text-anchor="middle">{tick:,.0f}</text>'
        )
    for index, (name, (label, colour)) in enumerate(_SERIES.items()):
        points = [(x(row["step"]), y(row[name])) for row in history if name in row]
        line = " ".join(f"{px},{py}" for px, py in points)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if name == "val_loss" or len(points) == 1:
            parts += [f'<circle cx="{px}" cy="{py}" r="3" fill="{colour}"/>' for px, py in points]
        left = _RIGHT - 260 + 130 * index
        parts.append(f'<path d="M{left} 22h18" stroke="{colour}" stroke-width="3"/>')
        parts.append(f'<text x="{left + 24}" y="26">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    high = max(high, low + 0.01 * max(abs(low), 1))
    unit = 10 ** math.floor(math.log10((high - low) / 8))
    gap = next(n * unit for n in (1, 2, 5, 10, 20) if (high - low) / (n * unit) <= 8)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
