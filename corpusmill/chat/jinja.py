"""Run a tokenizer's Jinja chat template as `transformers` does."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from corpusmill.chat.forms import Conversation
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.tokens.tokenizer import Tokenizer

# MERGED A tokenizer's chat template as `transformers` loads and applies it: what a model will be served.

TODAY = datetime(2025, 1, 1)  # for templates that print the date: equal settings must give equal bytes


def templates_of(tokenizer: Tokenizer) -> dict[str, str]:
    """By name. `transformers` takes `tool_use` for a chat with tools, if there is one, and else `default`."""
    found = tokenizer.config.get("chat_template")
    if isinstance(found, list):
        named: dict[Any, Any] = {
            entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)
        }
    else:
        named = {"default": found}
    if (file := Path(tokenizer.path, "additional_chat_templates", "tool_use.jinja")).is_file():
        named["tool_use"] = file.read_text("utf-8-sig", "replace")
    return {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}


def token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """`bos_token` and the like. A SentencePiece model names them itself."""
    names = {token: name for name, token in tokenizer.markers.items()}
    own = tokenizer.roles if tokenizer.kind == "sentencepiece" else {}
    extra = tokenizer.config.get("extra_special_tokens")
    configured = (extra if isinstance(extra, dict) else {}) | tokenizer.config
    return {f"{role}_token": names[token] for role, token in own.items() if token in names} | {
        key: name for key, name in configured.items() if key.endswith("_token") and isinstance(name, str)
    }


def reference_for(tokenizer: Tokenizer) -> Any:
    """The tokenizer as `transformers` loads it, on our fixed date. Of SentencePiece, only the template."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    try:
        if tokenizer.kind == "huggingface":
            reference = PreTrainedTokenizerFast.from_pretrained(Path(tokenizer.path).resolve())
        else:
            empty = tokenizers.Tokenizer(tokenizers.models.BPE())
            given = token_variables(tokenizer) | {"chat_template": templates_of(tokenizer)}
            reference = PreTrainedTokenizerFast(tokenizer_object=empty, **given)
    except Exception as error:  # the compiled library raises bare Exceptions
        raise CorpusmillError(
            f"{tokenizer.path}: transformers can't load it ({first_line(error)}), so its chat template "
            "can't be checked. Mend the folder, or choose chatml or tags."
        ) from None
    return reference


def apply_reference(reference: Any, chat: Conversation, **options: Any) -> Any:
    given = {"tools": chat.tools, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    return reference.apply_chat_template(
        chat.messages, **given, **options, **{"strftime_now": TODAY.strftime, **chat.args}
    )


# MERGED Run a tokenizer's Jinja chat template as `transformers` does, but with a fixed date, and faster.

_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "partition", "rpartition", "find")
_SAFE: dict[type, frozenset[str]] = {
    str: frozenset({*_SEARCHES, "strip", "lstrip", "rstrip"}),
    dict: frozenset({"get", "items"}),
    LoopContext: frozenset({"first", "last", "index", "index0"}),
}
_SCOPES = {"_loop_vars", "_block_vars"}  # Jinja adds these to every call
_COMPACT = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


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


class _Compiler(CodeGenerator):
    """Reads `message.role` straight from a dict, where Jinja would first look for such an attribute."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if hasattr(dict, node.attr):
            super().visit_Getattr(node, frame)
            return
        self.write(f"(_of[{node.attr!r}] if (_of := ")
        self.visit(node.node, frame)
        self.write(
            f").__class__ is dict and {node.attr!r} in _of else environment.getattr(_of, {node.attr!r}))"
        )


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks take most of a rendering. These cases would pass them, and so skip them."""

    code_generator_class = _Compiler

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if attribute in _SAFE.get(kind, ()):
            return getattr(obj, attribute)
        if kind is dict and not hasattr(dict, attribute) and attribute not in obj:
            return self.undefined(obj=obj, name=attribute)
        if kind is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        is_method = type(function) is BuiltinMethodType
        if (
            is_method
            and function.__name__ in _SAFE.get(type(function.__self__), ())
            and options.keys() <= _SCOPES
        ):
            return function(*args)
        return super().call(context, function, *args, **options)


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
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _COMPACT(value)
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
