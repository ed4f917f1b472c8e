import math
from html.parser import HTMLParser

import pytest

from kvrouter.errors import InputError
from kvrouter_loadtest.output import Plot, Table
from kvrouter_loadtest.report import write_report

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, folder, title, *parts):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        write_report(folder / "page.html", title, parts)
        self.source = (folder / "page.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("text", ['</svg><script>"&amp;', "_a $\\b$ 模型", "bytes \udcff"], ids=ascii)
def test_text_stays_text_wherever_it_stands(tmp_path, text):
    plot = Plot(text, "x", "y", {text: [(1, 2)], "other": [(2, 3)]})
    page = Page(tmp_path, text, text, Table([text], [[text]], text), plot)
    assert "script" not in page.tags
    assert page.texts.count(text.replace("\udcff", "?")) == 8


def test_a_page_needs_no_other_file_and_is_the_same_each_time(tmp_path):
    plot = Plot("", "x", "y", {"a": [(1, 2), (3, 4)]})
    page = Page(tmp_path, "", plot)
    assert page.links and all(link.startswith("#") for link in page.links)
    assert page.source.count("url(") == page.source.count("url(#")
    assert page.source == Page(tmp_path, "", plot).source


@pytest.mark.parametrize(
    ("series", "plots"),
    [
        ({}, 0),
        ({"a": []}, 0),
        ({"a": [(1, math.nan), (2, math.inf), (3, 0)]}, 0),
        ({"a": [(1, math.nan), (2, 5)], "b": []}, 1),
    ],
)
def test_only_points_that_exist_are_drawn(tmp_path, series, plots):
    page = Page(tmp_path, "", Plot("", "x", "y", series, log_x=True, log_y=True))
    assert page.tags.count("svg") == plots and ("No data." in page.texts) == (not plots)


def test_a_narrow_logarithmic_axis_has_numbers(tmp_path):
    page = Page(tmp_path, "", Plot("", "x", "y", {"a": [(0, 2100), (0, 2900)]}, log_y=True))
    assert "2,400" in page.texts


def test_a_page_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InputError, match="cannot write"):
        write_report(tmp_path, "", [])
