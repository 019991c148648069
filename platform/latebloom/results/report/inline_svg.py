"""Turns matplotlib's SVG document into a compact element that can share a page with others."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from markupsafe import Markup

ROLE_PREFIX = "role:"  # A group whose id starts with it holds marks of one style, and the rest of the id is its class.
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
_EXTRA_DECIMALS = re.compile(r"(?<=\.\d)\d+")
_SPACE_AROUND_COMMAND = re.compile(r"\s*([MLCz])\s*")


def inline_svg(document: str, label: str) -> Markup:
    """The page's stylesheet sets its size. `label` is for screen readers."""
    root = ElementTree.fromstring(document)
    for element in root.iter():
        _simplify(element)
    # It holds a rule for `*`, which would apply to the whole page.
    root.remove(root.findall("defs[style]")[0])
    for link in root.findall(".//a"):
        _make_tooltip(link)
    for group in root.findall(".//g[@id]"):
        # Every chart numbers its groups alike, and nothing refers to them.
        name = group.attrib.pop("id")
        if name.startswith(ROLE_PREFIX):
            group.set("class", name.removeprefix(ROLE_PREFIX))
            _share_attributes(group)
    root.attrib = {"class": "chart", "viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _simplify(element: Element) -> None:
    """Drop namespaces, which HTML does without, as well as indentation and digits below a tenth of a pixel."""
    element.tag = element.tag.rpartition("}")[2]
    if _XLINK_HREF in element.attrib:
        element.set("href", element.attrib.pop(_XLINK_HREF))
    element.tail = None
    if element.tag == "text":
        element.attrib.pop("transform", None)  # a rotation by 0, as all our text is level
    else:
        element.text = None
    for name in ("x", "y", "d"):
        if name in element.attrib:
            shortened = _EXTRA_DECIMALS.sub("", element.attrib[name])
            element.set(name, _SPACE_AROUND_COMMAND.sub(r"\1", shortened).strip())


def _make_tooltip(link: Element) -> None:
    """A link's address is the text to show."""
    text = link.get("href")
    link.tag = "g"
    link.attrib.clear()
    if text:
        title = Element("title")
        title.text = text
        link.insert(0, title)


def _share_attributes(group: Element) -> None:
    """Say once what matplotlib repeats for every mark."""
    for mark in group.findall(".//g/*"):
        for name in ("style", "clip-path"):
            if name in mark.attrib:
                group.set(name, mark.attrib.pop(name))
