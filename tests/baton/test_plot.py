import math
from xml.etree import ElementTree

import pytest

from baton import plot

TEXT = '"><script>&'


def marks(chart, tag):
    return ElementTree.fromstring(chart).findall(f"{{*}}{tag}")


def test_bars_are_as_tall_as_their_values():
    chart = plot.bar_chart("t", ["a", "b", "c"], {"s": [10, None, 40]}, y_label="y")
    short, tall, _legend = (float(bar.get("height")) for bar in marks(chart, "rect"))
    assert tall == pytest.approx(4 * short)


@pytest.mark.parametrize("points", [[], [(0, 0)], [(1, -3), (2, 1e9)], [(1e-6, 1e-6)], [(1, math.nan), (2, math.inf)]])
def test_every_finite_point_is_drawn_inside_the_chart(points):
    dots = marks(plot.line_chart("t", {"s": points}, x_label="x", y_label="y"), "circle")
    assert len(dots) == sum(math.isfinite(y) for _, y in points)
    assert all(0 < float(dot.get("cx")) < 520 and 0 < float(dot.get("cy")) < 300 for dot in dots)


def test_every_string_stays_text():
    lines = plot.line_chart(TEXT, {TEXT: [(1, 1)]}, x_label=TEXT, y_label=TEXT)
    bars = plot.bar_chart(TEXT, [TEXT], {TEXT: [1]}, y_label=TEXT)
    assert [text.text for chart in (lines, bars) for text in marks(chart, "text")].count(TEXT) == 8
    assert "<script" not in plot.page(TEXT, [TEXT, plot.heading(TEXT), plot.table([TEXT], [[TEXT]]), lines, bars])
