"""dvc.yaml as text: put our items into it, and leave the user's stages and every comment as they are."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import layout, revisions
from corpusmill.project.editing import compose, inline, load

Blocks = Mapping[str, Mapping[str, Any]]

HEADING = """\
# The pipeline, top to bottom. `corpusmill sync` writes its stanzas from params.yaml, and keeps your own
# stages and comments. Run it when `check` asks you to, or when DVC can't find a key that you have removed.
"""

_LISTS = ("vars", "plots")  # the other blocks are mappings
_USERS_KEYS = ("desc", "meta", "frozen")  # in a stanza of ours
UNREVISED = ("check", "stamp", "curate_references")  # scripts that build no data
_WIDTH = 110


@dataclass(frozen=True)
class Item:
    name: str
    value: Any
    above: str  # the comments and blank lines before it
    text: str


def read_pipeline() -> str:
    if not layout.PIPELINE.is_file():
        return HEADING
    try:
        text = layout.PIPELINE.read_text("utf-8-sig")
        stages = (load(text) or {}).get("stages") or {}
        if all(isinstance(stanza, dict) for stanza in stages.values()):
            return text.removesuffix("\n") + "\n"
        raise ValueError("each stage must be a mapping")
    except (YAMLError, ValueError, AttributeError) as error:
        raise CorpusmillError(f"dvc.yaml is not valid. Fix what is named below.\n{error}") from None


def stages_in(text: str) -> dict[str, Any]:
    return dict((load(text) or {}).get("stages") or {})


def body_of(stanza: dict[str, Any]) -> dict[str, Any]:
    return dict(stanza.get("do", stanza))


def script_of(stanza: dict[str, Any]) -> str | None:
    found = re.match(r"python -m stages\.(\w+)", str(body_of(stanza).get("cmd")))
    return found[1] if found else None


def is_our_stage(name: str, stanza: dict[str, Any]) -> bool:
    """By its revision too, since the user's stage may have a name that a later release takes."""
    script = script_of(stanza)
    if script is None or not (name == script or name.endswith(f"_{script}")):
        return False
    return script in UNREVISED or revisions.RECORD.name in str(body_of(stanza).get("params"))


def stale_stages(text: str, wanted: Mapping[str, Any]) -> list[str]:
    """Our stanzas that are missing, different or left over."""
    found = {name: stanza for name, stanza in stages_in(text).items() if is_our_stage(name, stanza)}
    return [
        name
        for name in {**wanted, **found}
        if name not in wanted or found.get(name) != _with_users_keys(wanted[name], found.get(name, {}))
    ]


def synced(text: str, wanted: Blocks, is_ours: Callable[[str, Any], bool] = is_our_stage) -> str:
    """`text` with exactly the `wanted` items of ours."""
    for name, stanza in stages_in(text).items():
        if name in wanted["stages"] and not is_ours(name, stanza):
            raise CorpusmillError(
                f"dvc.yaml: your stage `{name}` has a name that params.yaml now needs. Rename it."
            )
    known = {name.replace("_", "-") for name in revisions.installed()} | {"test-split", "train-split"}
    owners: dict[str, Callable[[str, Any], bool]] = {
        "vars": lambda name, value: (name, value) == ("probe", {}),
        "artifacts": lambda name, value: name in known and str(value.get("path")).startswith("data/"),
        "plots": lambda name, value: name == "Token coverage of the corpora",
        "stages": is_ours,
    }
    for block, items in wanted.items():
        text = edit_block(text, block, items, owners[block])
    return text


def edit_block(text: str, block: str, wanted: Mapping[str, Any], is_ours: Callable[[str, Any], bool]) -> str:
    lines = re.findall(r".*\n", text)
    root = compose(text)
    key, node = next((pair for pair in (root.value if root else []) if pair[0].value == block), (None, None))
    if key is None:
        return edit_block(f"{text}\n{block}:\n", block, wanted, is_ours) if wanted else text
    header = key.start_mark.line
    later = (each.start_mark.line for each, _ in root.value if each.start_mark.line > header)
    stop = _without_comments(lines, header + 1, min(later, default=len(lines)))
    values = load(text)[block] or ([] if block in _LISTS else {})
    if getattr(node, "flow_style", False):
        if not wanted and not any(is_ours(*pair) for pair in _named(block, values)):
            return text
        spread = "".join(_render(block, name, value, "  ") for name, value in _named(block, values))
        return edit_block(
            "".join([*lines[:header], f"{block}:\n", spread, *lines[stop:]]), block, wanted, is_ours
        )
    found = list(_items(lines, block, node, values, header + 1, stop))
    indent = found[0].text[: -len(found[0].text.lstrip())] if found else "  "
    items = [
        _updated(block, item, wanted, indent) if is_ours(item.name, item.value) else item for item in found
    ]
    place = 0
    for name, value in wanted.items():
        names = [item.name for item in items]
        if name not in names:
            items.insert(
                place, Item(name, value, "\n" * (block == "stages"), _render(block, name, value, indent))
            )
        place = max(place, [item.name for item in items].index(name)) + 1
    body = "".join(item.above + item.text for item in items)
    if body and not (found and found[0].above.startswith("\n")):
        body = body.lstrip("\n")
    if not any(item.text for item in items):
        return "".join([*lines[:header], body, *lines[stop:]]) if found else text
    return "".join([*lines[: header + 1], body, *lines[stop:]])


def _named(block: str, values: Any) -> list[tuple[str, Any]]:
    """A list's item goes by its only key. One that has none, such as a file's name, is its own value."""
    if block not in _LISTS:
        return list(values.items())
    return [
        next(iter(each.items())) if isinstance(each, dict) and len(each) == 1 else ("", each)
        for each in values
    ]


def _items(lines: list[str], block: str, node: Any, values: Any, first: int, stop: int) -> Iterator[Item]:
    nodes = [each if block in _LISTS else each[0] for each in node.value] if values else []
    starts = [each.start_mark.line for each in nodes]
    for (name, value), start, following in zip(
        _named(block, values), starts, [*starts[1:], stop], strict=False
    ):
        end = _without_comments(lines, start, following)
        yield Item(name, value, "".join(lines[first:start]), "".join(lines[start:end]))
        first = end


def _without_comments(lines: list[str], start: int, stop: int) -> int:
    """Where these lines end, less the comments that lead into what follows."""
    while stop > start and lines[stop - 1].lstrip()[:1] in ("", "#"):
        stop -= 1
    return stop


def _updated(block: str, item: Item, wanted: Mapping[str, Any], indent: str) -> Item:
    value = wanted.get(item.name)
    if block == "stages" and value:
        value = _with_users_keys(value, item.value)
    if value == item.value:
        return item
    comments = re.findall(r"""(?m)"[^"\n]*"|'[^'\n]*'|(?:^|[ \t])(#.*)""", item.text)
    above = item.above + "".join(f"{indent}{comment}\n" for comment in comments if comment)
    if value is None:
        return replace(item, above=above if above.strip() else "", text="")
    return replace(item, above=above, text=_render(block, item.name, value, indent))


def without_users_keys(stanza: dict[str, Any]) -> dict[str, Any]:
    body = {key: value for key, value in body_of(stanza).items() if key not in _USERS_KEYS}
    return stanza | {"do": body} if "do" in stanza else body


def _with_users_keys(ours: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in body_of(found).items() if key in _USERS_KEYS}
    return ours | ({"do": ours["do"] | kept} if "do" in ours else kept)


def _render(block: str, name: str, value: Any, indent: str) -> str:
    if block in _LISTS:
        return f"{indent}- {_pair(name, value, indent + '  ').lstrip() if name else inline(value) + chr(10)}"
    return _pair(name, value, indent, spread=block == "stages")


def _pair(key: str, value: Any, indent: str, *, spread: bool = False) -> str:
    """On one line where that fits. A stanza has a line for each of its keys."""
    head, inner = f"{indent}{inline(key)}:", indent + "  "
    line = f"{head} {value if key == 'cmd' and load(f'_: {value}') == {'_': value} else inline(value)}\n"
    if isinstance(value, dict) and value and (spread or key in ("do", "foreach") or len(line) > _WIDTH):
        return head + "\n" + "".join(_pair(name, each, inner) for name, each in value.items())
    if isinstance(value, list) and value and all(isinstance(each, dict) and len(each) == 1 for each in value):
        return (
            head
            + "\n"
            + "".join(_render(_LISTS[0], name, each, inner) for name, each in _named(_LISTS[0], value))
        )
    if not isinstance(value, list) or len(line) <= _WIDTH:
        return line
    lines = [f"{head} ["]
    for word in map(inline, value):
        if len(lines[-1]) + len(word) >= _WIDTH and not lines[-1].endswith("["):
            lines.append(" " * (len(head) + 2))
        lines[-1] += f"{word}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + "]\n"
