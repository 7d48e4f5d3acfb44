"""dvc.yaml as text: put our items into it, and leave the user's stages and every comment as they are."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.project import revisions
from corpusmill.project.editing import comments_in, compose, inline, load
from corpusmill.project.stanzas import COVERAGE_PLOT, artifacts
from corpusmill.settings.params import kinds

Blocks = Mapping[str, Mapping[str, Any]]

HEADING = """\
# The pipeline, top to bottom. `corpusmill sync` writes its stanzas from params.yaml, and keeps your own
# stages and comments. Run it when `check` asks you to, or when DVC can't find a key that you have removed.
"""

# Projects of earlier releases run these, and `sync` clears their stanzas and outputs away.
RETIRED_SCRIPTS = ("stamp", "curate_references")

_LISTS = ("vars", "plots")  # the other blocks are mappings
_USERS_KEYS = ("desc", "meta", "frozen")  # in a stanza of ours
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
        blocks = load(text) or {}
        for block in ("vars", "artifacts", "plots", "stages"):
            if not isinstance(blocks.get(block), (list if block in _LISTS else dict) | None):
                raise ValueError(f"`{block}` must be a {'list' if block in _LISTS else 'mapping'}.")
        for name, stanza in stages_in(text).items():
            if not (
                isinstance(name, str) and isinstance(stanza, dict) and isinstance(stanza.get("do", {}), dict)
            ):
                raise ValueError(
                    f"The stage {name} must be a mapping, with a name in quotes if it is a number."
                )
        return text.removesuffix("\n") + "\n"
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
    if script in (*layout.UNREVISED, *RETIRED_SCRIPTS):
        return name == script or (script == "stamp" and name.endswith("_stamp"))
    files = [each for each in body_of(stanza).get("params") or [] if isinstance(each, dict)]
    return name == script and any(
        str(file).endswith(revisions.RECORD.name) and keys == [script]
        for each in files
        for file, keys in each.items()
    )


def stale_stages(text: str, wanted: Mapping[str, Any]) -> list[str]:
    """Our stanzas that are missing, different or left over."""
    found = {name: stanza for name, stanza in stages_in(text).items() if is_our_stage(name, stanza)}
    return [name for name in {**wanted, **found} if _meaning(found.get(name)) != _meaning(wanted.get(name))]


def _meaning(stanza: dict[str, Any] | None) -> Any:
    """Whatever the order of its lists, which `dvc freeze` sorts."""
    if stanza is None:
        return None
    body = body_of(without_users_keys(stanza))
    lists = {
        key: sorted(json.dumps(each, sort_keys=True) for each in value)
        for key, value in body.items()
        if isinstance(value, list)
    }
    return stanza.get("foreach"), body | lists


def synced(text: str, wanted: Blocks, is_ours: Callable[[str, Any], bool] = is_our_stage) -> str:
    """`text` with exactly the `wanted` items of ours."""
    theirs = {name: stanza for name, stanza in stages_in(text).items() if not is_ours(name, stanza)}
    for name in theirs.keys() & wanted["stages"].keys():
        raise CorpusmillError(
            f"dvc.yaml: your stage `{name}` has a name that params.yaml now needs. Rename it."
        )
    owners: dict[str, Callable[[str, Any], bool]] = {
        "vars": lambda name, value: (name, value) == ("probe", {}),
        "artifacts": lambda name, value: (
            isinstance(value, dict)
            and artifacts(kinds().values()).get(name, {}).get("path") == value.get("path", "")
        ),
        "plots": lambda name, _: name == COVERAGE_PLOT,
        "stages": is_ours,
    }
    try:
        for block, items in wanted.items():
            text = edit_block(text, block, items, owners[block])
        if theirs.items() <= stages_in(text).items() and not stale_stages(text, wanted["stages"]):
            return text
    except YAMLError:
        pass
    raise CorpusmillError(
        "dvc.yaml can't be edited safely, so it is unchanged. Remove any anchor (&name) from our stanzas "
        "and any `...` line, or move your stages aside for one sync."
    )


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
        comments = [f"{comment}\n" for comment in comments_in("".join(lines[header:stop]))]
        spread = "".join(_render(block, name, value, "  ") for name, value in _named(block, values))
        return edit_block(
            "".join([*lines[:header], *comments, f"{block}:\n", spread, *lines[stop:]]),
            block,
            wanted,
            is_ours,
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
    """An artifact is written once: its description and labels are then the user's."""
    value = wanted.get(item.name)
    is_stage = block == "stages" and value is not None
    is_same = _meaning(value) == _meaning(item.value) if is_stage else value == item.value
    if is_same or (block == "artifacts" and value):
        return item
    above = item.above + "".join(f"{indent}{comment}\n" for comment in comments_in(item.text))
    if value is None:
        return replace(item, above=above if above.strip() else "", text="")
    value = _with_users_keys(value, item.value) if is_stage else value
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
