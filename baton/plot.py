"""Charts as SVG, and a page that holds them and needs no other file. Every string passed in is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")  # Okabe and Ito's
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 64, 496, 40, 240
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em }
svg { width: 520px; max-width: 100%; margin: 1em 12px 0 0; vertical-align: top }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: 0.2em 0.9em; border-bottom: 1px solid #8884; text-align: right; overflow-wrap: anywhere }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""


class Markup(str):
    """HTML or SVG that this module made, which `page` does not escape again."""


def number(value: float) -> str:
    """Three significant digits or more, with no exponent for the sizes that benchmarks meet."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def line_chart(
    title: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    *,
    x_label: str,
    y_label: str,
    level: float | None = None,
) -> Markup:
    """Each series is a name and its (x, y) points. `level` draws a dashed line across, as for a target."""
    lines = [[(x, y) for x, y in points if math.isfinite(x + y)] for points in series.values()]
    xs = _ticks(x for points in lines for x, _ in points)
    ys = _ticks([level or 0, *(y for points in lines for _, y in points)])
    marks = [_text(_scale(x, xs, _LEFT, _RIGHT), _BOTTOM + 16, number(x)) for x in xs]
    if level is not None:
        marks.append(_rule(_scale(level, ys, _BOTTOM, _TOP), 'stroke-dasharray="5 4"'))
    for index, points in enumerate(lines):
        placed = [(_scale(x, xs, _LEFT, _RIGHT), _scale(y, ys, _BOTTOM, _TOP)) for x, y in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{_colour(index)}" stroke-width="2"/>')
        if len(placed) <= 24:
            marks += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{_colour(index)}"/>' for x, y in placed]
    return _chart(title, list(series), ys, marks, x_label, y_label)


def bar_chart(
    title: str, groups: Sequence[str], series: Mapping[str, Sequence[float | None]], *, y_label: str
) -> Markup:
    """Each series is a name and a value for each group. None leaves a bar out."""
    ys = _ticks(value for values in series.values() for value in values if value is not None)
    room = (_RIGHT - _LEFT) / max(len(groups), 1)
    width = min(0.8 * room / max(len(series), 1), 64)
    marks = [_text(_LEFT + room * (place + 0.5), _BOTTOM + 16, group) for place, group in enumerate(groups)]
    for index, values in enumerate(series.values()):
        for place, value in enumerate(values):
            if value is not None and math.isfinite(value):
                x = _LEFT + room * (place + 0.5) + width * (index - len(series) / 2)
                top, bottom = sorted(_scale(end, ys, _BOTTOM, _TOP) for end in (value, 0))
                box = f'x="{x + 1:.1f}" y="{top:.1f}" width="{max(width - 2, 1):.1f}" height="{bottom - top:.1f}"'
                marks.append(f'<rect {box} fill="{_colour(index)}"><title>{number(value)}</title></rect>')
                if width >= 26:
                    marks.append(_text(x + width / 2, top - 4, number(value), 'font-size="11"'))
    return _chart(title, list(series), ys, marks, "", y_label)


def heading(text: str) -> Markup:
    return Markup(f"<h2>{escape(text)}</h2>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return Markup(f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>")


def page(title: str, parts: Iterable[str]) -> str:
    """Parts are charts, headings and tables. Any other string becomes a paragraph. Save the page as UTF-8."""
    body = "\n".join(part if isinstance(part, Markup) else f"<p>{escape(part)}</p>" for part in parts)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n{body}\n</html>\n"
    )


def _chart(title: str, names: list[str], ys: list[float], marks: list[str], x_label: str, y_label: str) -> Markup:
    parts = [_text(_WIDTH / 2, 18, title, 'font-size="14" font-weight="600"')]
    for tick in ys:
        y = _scale(tick, ys, _BOTTOM, _TOP)
        parts += [_rule(y, 'opacity="0.15"'), _text(_LEFT - 6, y + 4, number(tick), 'text-anchor="end"')]
    parts += [*marks, _text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, x_label)]
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 14, y_label, 'transform="rotate(-90)"'))
    x, y = _LEFT, _BOTTOM + (56 if x_label else 40)
    for index, name in enumerate(names):
        width = 32 + 7 * len(name)
        if x > _LEFT and x + width > _WIDTH:
            x, y = _LEFT, y + 18
        parts.append(f'<rect x="{x}" y="{y - 10}" width="11" height="11" fill="{_colour(index)}"/>')
        parts.append(_text(x + 16, y, name, 'text-anchor="start"'))
        x += width
    return Markup(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 10:.0f}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" text-anchor="middle" '
        f'fill="currentColor">{"".join(parts)}</svg>'
    )


def _ticks(values: Iterable[float]) -> list[float]:
    """Round numbers that span the values and zero."""
    ends = [0.0, *filter(math.isfinite, values)]
    low, high = min(ends), max(ends) if any(ends) else 1.0
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 6)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(value: float, ticks: list[float], start: float, end: float) -> float:
    return start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0])


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _rule(y: float, style: str) -> str:
    return f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="currentColor" {style}/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
