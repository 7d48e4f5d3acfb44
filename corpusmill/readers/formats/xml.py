"""Parse XML as a stream, within limits. Namespaces are dropped, since a format's versions differ in them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from corpusmill.readers.files import MAX_DOCUMENT_BYTES, Unreadable, too_large

_MAX_DEPTH = 200
_MAX_ELEMENTS = 2_000_000  # Those that are held at once. Each takes up to 400 bytes.
_STEP = 1 << 18


def xml_elements(blocks: Iterable[bytes], tags: Collection[str] = ()) -> Iterator[Element]:
    """Yield each element with one of these tags, taken out of its parent, and at last the root.

    Damage raises `expat.ExpatError`.
    """
    builder, parser = TreeBuilder(), expat.ParserCreate(namespace_separator="}")
    opened: list[Element] = []
    finished: list[Element] = []
    elements = size = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal elements
        named = {key.rpartition("}")[2]: value for key, value in attributes.items()}
        opened.append(builder.start(tag.rpartition("}")[2], named))
        elements += 1
        if len(opened) > _MAX_DEPTH or elements > _MAX_ELEMENTS:
            raise Unreadable(
                f"its XML is past the limit of {_MAX_DEPTH} levels or {_MAX_ELEMENTS:,} elements. "
                "Cut it up or remove it."
            )

    def end(_: str) -> None:
        nonlocal elements, size
        element = builder.end(opened.pop().tag)
        if element.tag in tags or not opened:
            finished.append(element)
            elements = size = 0
            if opened:
                del opened[-1][-1]

    parser.buffer_text, parser.EntityDeclHandler = True, _check_entity
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    for block in blocks:
        for offset in range(0, len(block), _STEP):
            if (size := size + len(part := block[offset : offset + _STEP])) > MAX_DOCUMENT_BYTES:
                raise too_large()
            parser.Parse(part)
            yield from finished
            finished.clear()
    parser.Parse(b"", True)
    yield from finished


def refuse_entities(content: bytes) -> None:
    """Refuse an entity bomb in XML that another parser will read, and that may be ill-formed."""

    def stop(*_: object) -> None:
        raise EOFError

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = _check_entity, stop
    with suppress(EOFError, expat.ExpatError, ValueError, LookupError):
        parser.Parse(content)


def _check_entity(name: str, _is_parameter: bool, value: str | None, *_: Any) -> None:
    """Allow only a name for one character, as books define `nbsp`."""
    if value is None or len(value) > 1:
        raise Unreadable(
            f"its XML defines the entity {name[:40]!r}, which could expand without limit. Remove the "
            "file, or save it again with the program that made it."
        )
