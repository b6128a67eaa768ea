import re
from xml.etree import ElementTree

from gpunb._reports.streams import Span, Timeline, Wait
from gpunb.streams import timeline


def span(label, stream, start, end):
    return Span(label, "main", 0, 0.001, "cuda:0", stream, start, end)


def svg_of(report):
    return ElementTree.fromstring(re.search("<svg.*</svg>", report._repr_html_(), re.DOTALL)[0])


PIPELINE = Timeline(
    (span("load", "a", 0, 0.03), span("use", "b", 0.03, 0.06)),
    (Wait("cuda:0", "b", 0, 0.03, "cuda:0", "a", 0.03),),
)


def test_the_text_form_draws_work_and_waits_to_scale():
    heading, *_, first, second = repr(PIPELINE).splitlines()
    assert heading == "Timeline  60 ms, 2 spans on 2 streams, 1 wait"
    assert f"|{'█' * 30}{' ' * 30}|" in first and first.endswith("30 ms")
    assert f"|{'·' * 30}{'█' * 30}|" in second


def test_the_picture_has_a_bar_for_each_span_and_an_arrow_for_each_wait():
    svg = svg_of(PIPELINE)
    *_, load, use = svg.findall("g[@class='gpunb-span']/rect")
    [arrow] = svg.findall("g[@class='gpunb-arrow']/circle")
    assert load.get("width") == use.get("width") and load.get("fill") != use.get("fill")
    assert arrow.get("cx") == use.get("x")


def test_overlapping_spans_are_stacked_and_counted_once():
    report = Timeline((span("outer", "a", 0, 2), span("inner", "a", 0.5, 1)))
    *_, outer, inner = svg_of(report).findall("g[@class='gpunb-span']/rect")
    assert float(inner.get("y")) >= float(outer.get("y")) + float(outer.get("height"))
    assert repr(report).endswith(" 2 s")


def test_names_stay_text():
    name = '<script>"&'
    svg = svg_of(Timeline((span(name, name, 0, 1),), (Wait("host", "b", 0, 1, "cuda:0", name, 1),)))
    assert not svg.findall(".//script")
    assert name in [text.text for text in svg.iter("text")]


def test_work_that_took_no_time_can_be_drawn():
    assert svg_of(Timeline((Span("blink", "main", 1, 1, None, None, 1, 1),))).find("g/rect") is not None


def test_a_timeline_that_was_never_opened_says_how_to_use_it():
    assert "with timeline() as picture:" in repr(timeline())
