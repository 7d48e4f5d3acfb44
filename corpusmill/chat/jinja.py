"""Run a tokenizer's Jinja chat template as `transformers` does, but faster and on a fixed date.

Building the environment here keeps `transformers` out of the workers. The risk is that the two drift apart,
so `reference_for` loads the real one, and each build compares a sample with it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from string import ascii_letters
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

from corpusmill.chat.chat import Message, UnusableChat
from corpusmill.chat.forms import Conversation
from corpusmill.chat.rendering import templates_of
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.tokens.tokenizer import Tokenizer

TODAY = datetime(2025, 1, 1)  # for templates that print the date: equal settings must give equal bytes

_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in CODES %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"  # Jinja drops this line break
)
_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "partition", "rpartition", "find")
_SAFE: dict[type, frozenset[str]] = {
    str: frozenset({*_SEARCHES, "strip", "lstrip", "rstrip"}),
    dict: frozenset({"get", "items"}),
    LoopContext: frozenset({"first", "last", "index", "index0"}),
}
_SCOPES = {"_loop_vars", "_block_vars"}  # Jinja adds these to every call
_COMPACT = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class TemplateFailure(UnusableChat):
    """A chat that the template can't write, or whose answers can't be found in what it writes."""

    def __init__(self, reason: str, explanation: str) -> None:
        super().__init__(f"template_{reason}")
        self.explanation = explanation


@dataclass(frozen=True)
class JinjaTemplate:
    """The source of one template, with what its tokenizer gives it."""

    source: str
    variables: Mapping[str, str]  # bos_token and the like
    markers: tuple[str, ...]

    def render(self, chat: Conversation, messages: list[Message], *, prompt: bool = False) -> str:
        """Render `messages` with the chat's tools and arguments. `prompt` adds the generation prompt."""
        given: dict[str, Any] = {"documents": None, **self.variables, **chat.args}
        given |= {"messages": messages, "tools": chat.tools, "add_generation_prompt": prompt}
        try:
            return run(self.source, given)
        except Exception as error:  # a template can raise anything
            raise TemplateFailure("rejects_chat", f"it fails with: {str(error)[:200]}") from None

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        """A pattern whose `split` gives texts at the even indices and markers at the odd ones."""
        return re.compile(f"({_any_of(sorted(self.markers, key=len, reverse=True))})")

    @cached_property
    def variables_read(self) -> frozenset[str]:
        """The names that the template reads without setting them."""
        return frozenset(meta.find_undeclared_variables(_environment().parse(self.source)))

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """The strings that the template searches texts for, such as `</think>`, longest first."""
        tree = _environment().parse(self.source)
        searched = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
                searched += call.args[:1]
        constants = (node.value for node in searched if isinstance(node, nodes.Const))
        texts = {value.strip() for value in constants if type(value) is str}
        # A short string is punctuation, and one that starts with a letter is the name of a key.
        keywords = [text for text in texts if len(text) > 3 and not text[0].isalnum()]
        return tuple(sorted(keywords, key=lambda keyword: (-len(keyword), keyword)))

    def between_keywords(self, text: str) -> list[str]:
        """Cut a text at the keywords, and return the pieces that are not blank."""
        return [piece for piece in map(str.strip, re.split(_any_of(self.keywords), text)) if piece]

    def matched_length(self, prompt: str, text: str, start: int) -> int:
        """Measure how much of `prompt` the text has at `start`, in whole markers, XML tags and words."""
        if text.startswith(prompt, start):
            return len(prompt)
        length = 0
        for unit in self._unit_pattern.finditer(prompt):
            if not text.startswith(unit[0], start + length):
                break
            length = unit.end()
        return length

    @cached_property
    def _unit_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"{self.marker_pattern.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)


def run(template: str, variables: Mapping[str, Any]) -> str:
    compiled = _compiled(template)
    context = compiled.new_context({**_environment().globals, **variables}, shared=True)
    return "".join(compiled.root_render_func(context))


def token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Return `bos_token` and the like, for a template to read. A SentencePiece model names them itself."""
    names = {token: name for name, token in tokenizer.markers.items()}
    own = tokenizer.roles if tokenizer.kind == "sentencepiece" else {}
    extra = tokenizer.config.get("extra_special_tokens")
    configured = (extra if isinstance(extra, dict) else {}) | tokenizer.config
    return {f"{role}_token": names[token] for role, token in own.items() if token in names} | {
        key: name for key, name in configured.items() if key.endswith("_token") and isinstance(name, str)
    }


def reference_for(tokenizer: Tokenizer) -> Any:
    """Load the tokenizer with `transformers`, on our fixed date. Of SentencePiece, load only the template."""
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
    if isinstance(sources := reference.chat_template, dict):
        reference.chat_template = {name: _on_fixed_date(source) for name, source in sources.items()}
    elif sources:
        reference.chat_template = _on_fixed_date(sources)
    return reference


def apply_reference(reference: Any, chat: Conversation, **options: Any) -> Any:
    """Call `apply_chat_template`, for plain ids or text."""
    given = {"tools": chat.tools, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    return reference.apply_chat_template(chat.messages, **given, **options, **chat.args)


def _on_fixed_date(source: str) -> str:
    """Give a template its own `strftime_now`, since that of `transformers` can only read the clock."""
    if "strftime_now" not in source:
        return source
    codes = []
    for flag, letter in product(("%", "%-"), ascii_letters):
        with suppress(ValueError):  # platforms differ in which codes they know
            codes.append([flag + letter, TODAY.strftime(flag + letter)])
    return _DATE_MACRO.replace("CODES", json.dumps(codes)) + source


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches any of the texts. With none, it never matches."""
    return "|".join(map(re.escape, texts)) or "(?!)"


class _Compiler(CodeGenerator):
    """A compiler that reads `message.role` straight from a dict. Jinja would first try an attribute."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """Compile `a.b`, with a short cut for a dict that has the key."""
        if hasattr(dict, node.attr):
            super().visit_Getattr(node, frame)
            return
        self.write(f"(_of[{node.attr!r}] if (_of := ")
        self.visit(node.node, frame)
        self.write(
            f").__class__ is dict and {node.attr!r} in _of else environment.getattr(_of, {node.attr!r}))"
        )


class _Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox that skips its checks where they are sure to pass, since they take most of a rendering."""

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
    """The `{% generation %}` block of `transformers`, which here only writes its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Scope:
        """Parse the block as a plain scope."""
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
