"""Makes a matplotlib figure an element of the page."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from markupsafe import Markup
from matplotlib.figure import Figure

from metaschedule.common.formatting import visible

# Placeholder colours. They become CSS variables, which follow the reader's light or dark scheme.
INK, MUTED, GRID, PAPER, ACCENT, BAD = (f"#01020{n}" for n in range(6))
_VARIABLES = {INK: "ink", MUTED: "muted", GRID: "line", PAPER: "card", ACCENT: "accent", BAD: "bad"}
_COLOUR = re.compile("|".join(_VARIABLES))
_LONG_NUMBER = re.compile(r"(\.\d\d)\d+")
_REFERENCE = re.compile(r"(?:^|url\()#([\w-]+)")


def _tidy(element: Element, prefix: str, used: set[str]) -> None:
    """Removes namespaces, shortens numbers, and prefixes ids so that figures can share a page."""
    given, element.attrib = element.attrib, {}
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag != "text":
        element.text = None
    for key, value in given.items():
        key = key.rpartition("}")[2]
        if key == "style":
            value = _COLOUR.sub(lambda found: f"var(--{_VARIABLES[found[0]]})", value)
        elif key in ("href", "clip-path"):
            value = value.replace("#", f"#{prefix}-")
        elif key == "id":
            if value not in used:
                continue
            value = f"{prefix}-{value}"
        else:
            value = " ".join(_LONG_NUMBER.sub(r"\1", value).split())
        element.set(key, value)
    for each in element:
        _tidy(each, prefix, used)
    styles = {each.get("style") if each.tag == "use" else None for each in element}
    if len(styles) == 1 and (style := styles.pop()):  # dots share their parent's style
        element.set("style", style)
        for each in element:
            del each.attrib["style"]


def inline(
    figure: Figure, prefix: str, description: str, links: Mapping[str, tuple[str, str]] = {}
) -> Markup:
    """Returns a figure as an `<svg>`. `links` maps an artist's `gid` to an address and a tooltip.

    A user's names enter the figure only here, as an element's text, which is written out escaped.
    """
    file = io.BytesIO()
    figure.savefig(file, format="svg", transparent=True)
    root = ElementTree.fromstring(file.getvalue())
    for parent in list(root.iter()):
        parent[:] = [e for e in parent if not e.tag.endswith(("}metadata", "}style"))]
    linked = [(each, links[each.attrib["id"]]) for each in root.iter() if each.get("id") in links]
    used = {
        n for e in root.iter() for value in e.attrib.values() for n in _REFERENCE.findall(value)
    }
    _tidy(root, prefix, used)
    for element, (address, tooltip) in linked:
        element.tag = "a"
        element.attrib = {"href": address, "tabindex": "-1"}  # a table has the same links
        ElementTree.SubElement(element, "title").text = visible(tooltip)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
    return Markup(ElementTree.tostring(root, "unicode"))
