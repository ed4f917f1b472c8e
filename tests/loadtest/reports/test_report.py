import math
from html.parser import HTMLParser

import pytest

from kvrouter_loadtest.commands.options.common import REPORT
from kvrouter_loadtest.reports.page import render_report
from kvrouter_loadtest.reports.parts import Plot, Table

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, title, *parts):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.source = render_report(title, parts).decode()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("text", ['</svg><script>"&amp;', "_a $\\b$ 模型", "bytes \udcff"], ids=ascii)
def test_text_stays_text_wherever_it_stands(text):
    plot = Plot(text, "x", "y", {text: [(1, 2)], "other": [(2, 3)]})
    page = Page(text, text, Table([text], [[text]], text), plot)
    assert "script" not in page.tags
    assert page.texts.count(text.replace("\udcff", "?")) == 8


def test_a_page_needs_no_other_file_and_is_the_same_each_time():
    plot = Plot("", "x", "y", {"a": [(1, 2), (3, 4)]})
    page = Page("", plot)
    assert page.links and all(link.startswith("#") for link in page.links)
    assert page.source.count("url(") == page.source.count("url(#")
    assert page.source == Page("", plot).source


@pytest.mark.parametrize(
    ("series", "plots"),
    [
        ({}, 0),
        ({"a": []}, 0),
        ({"a": [(1, math.nan), (2, math.inf), (3, 0)]}, 0),
        ({"a": [(1, math.nan), (2, 5)], "b": []}, 1),
    ],
)
def test_only_points_that_exist_are_drawn(series, plots):
    page = Page("", Plot("", "x", "y", series, log_x=True, log_y=True))
    assert page.tags.count("svg") == plots and ("No data." in page.texts) == (not plots)


def test_a_narrow_logarithmic_axis_has_numbers():
    page = Page("", Plot("", "x", "y", {"a": [(0, 2100), (0, 2900)]}, log_y=True))
    assert "2,400" in page.texts


def test_a_page_is_known_as_a_report():
    assert REPORT.recognizes(render_report("<b>\nodd", []))
