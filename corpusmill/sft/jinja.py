"""Run a tokenizer's Jinja chat template as `transformers` does, but with a fixed date, and faster."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from corpusmill.sft.reference import TODAY

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0"})
_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "partition", "rpartition", "find")


def run(template: str, variables: Mapping[str, Any]) -> str:
    compiled = _compiled(template)
    context = compiled.new_context({**_environment().globals, **variables}, shared=True)
    return "".join(compiled.root_render_func(context))


@cache
def variables_read(template: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_environment().parse(template)))


@cache
def flags_of(template: str) -> tuple[str, ...]:
    """What the template searches texts for, such as `</think>` or `/no_think`, longest first."""
    tree, sought = _environment().parse(template), []
    for test in tree.find_all(nodes.Compare):
        sought += [test.expr] if test.ops[0].op in ("in", "notin") else []
    for call in tree.find_all(nodes.Call):
        sought += (
            call.args[:1] if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES else []
        )
    texts = {
        node.value.strip() for node in sought if isinstance(node, nodes.Const) and type(node.value) is str
    }
    flags = [text for text in texts if len(text) > 3 and not text[0].isalnum()]  # not the names of keys
    return tuple(sorted(flags, key=lambda flag: (-len(flag), flag)))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks take most of a rendering. These cases skip them, and give the same values."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_VALUES:
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


class _GenerationBlocks(Extension):
    """Accept `{% generation %}`, and write its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Scope:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _environment() -> _Sandbox:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
    return environment


@cache
def _compiled(template: str) -> jinja2.Template:
    return _environment().from_string(template)
