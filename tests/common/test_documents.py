"""A declared format's refusals name the field and the cause, in text that can be printed."""

import math
from typing import Annotated, Literal

import pytest
from msgspec import Meta

import metaschedule as ms
from metaschedule.common.documents import Document, Int64, Row, Size, Text, convert, dumps


class Point(Row, frozen=True):
    label: Text
    weight: float = 0.0


class Drawing(Document):
    points: Annotated[list[Point], Meta(max_length=1000)] = []  # noqa: RUF012
    style: Literal["solid", "dashed"] = "solid"
    seed: Int64 = 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "it must be an object, got `array`"),
        ({"seed": True}, "`seed` must be an integer, got `bool`"),
        ({"seed": 2**63}, "`seed` must be an integer <= 9223372036854775807"),
        ({"seed": -(10**400)}, "`seed` must be an integer >= -9223372036854775808"),
        ({"style": "bold"}, "`style` must be one of: solid, dashed"),
        ({"style": "\ud800"}, "it has a key or a keyword with a lone surrogate"),
        ({"\ud800": 0}, "it has a key or a keyword with a lone surrogate"),
        ({"a\x1b": 0}, "it has the unknown key `a\\x1b`"),
        ({"x" * 10**6: 0}, f"it has the unknown key `{'x' * 179}…"),
        ({"points": [["\ud800"]]}, "`points[0][0]` must be text with no lone surrogate"),
        ({"points": [["a", 10**400]]}, "`points[0][1]` is too large"),
        ({"points": [["a"]] * 1001}, "`points` is too long; the limit is 1,000"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_a_refusal_names_its_place_and_cause(data, message):
    with pytest.raises(ms.InputError) as refusal:
        convert(data, Drawing)
    assert str(refusal.value) == message


def test_a_rows_column_is_named():
    with pytest.raises(ms.InputError, match="`weight` must be a number, got `str`"):
        convert(["a", "1"], Point)


def test_what_is_written_keeps_the_spelling_of_json():
    drawing = Drawing([Point("é", math.inf), Point("", 1e-05)])
    text = '{"points":[["\\u00e9",Infinity],["",1e-05]],"style":"solid","seed":0}'
    assert dumps(drawing) == text
    assert convert(Size(1, 100).parsed(text), Drawing) == drawing
