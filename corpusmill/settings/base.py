"""Define what all settings share: their value types, and how a kind describes its stages."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from corpusmill.core import layout

if TYPE_CHECKING:
    from corpusmill.settings.params import Params


# MERGED The value types that sections share.
#
# The string under a field is its description in docs/reference/settings.md: see reference.py.
# A validator's message is printed after "KEY is VALUE, but ", so it starts in lower case.

HUB_REPO = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
OUR_TOKENIZER = "data/tokenizer"
LARGEST = 2**62  # of any integer setting, so that it fits an int64


class Section(BaseModel):
    # Strict, so that `rows: true` or `rows: "5"` is an error and not a guess.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def _whole(value: Any) -> Any:
    """YAML reads 1e8 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _name(value: str) -> str:
    # Names end up in paths, commands and DVC's dotted keys.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}", value):
        raise ValueError("a name has up to 64 letters, digits, `_` and `-`. Rename it.")
    return value


def _location(value: str) -> str:
    if not PurePosixPath(value).parts or value.startswith("~"):
        raise ValueError("DVC can't track that. Name a file or a subfolder, or give the full path.")
    return value


Whole = Annotated[int, BeforeValidator(_whole), Field(le=LARGEST)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[Whole, Field(ge=0)]
Seed = Amount
Fraction = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, AfterValidator(_name)]
Location = Annotated[str, AfterValidator(_location)]


# MERGED The names of special tokens that both the tokenizers and the check of params.yaml know.

# Tried in order when no configuration names the token.
USUAL_NAMES = {
    "bos": ("<|bos|>", "<bos>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]", "[BOS]"),
    "eos": ("<|eos|>", "<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[SEP]", "[EOS]"),
    "pad": ("<|pad|>", "<pad>", "[PAD]"),
}

# A `tags` tokenizer needs <|system|> and <|tool|> only for chats that have such turns.
REQUIRED_MARKERS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "tags": ("<|user|>", "<|assistant|>", "<|end|>"),
}


# MERGED What neither a row nor a setting may pass to a chat template.

# `apply_chat_template` sets these itself, or takes them as options of its own.
RESERVED_ARGS = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
    | {"return_assistant_tokens_mask", "sanitize_control_tokens", "raise_exception", "strftime_now", "self"}
)


# MERGED How a kind of source or artifact describes itself. dvc.yaml, `check` and the audits follow from this.

# What a setting names. All but a source are paths, and `check` tests that each is of its kind.
Role = Literal["source", "tokenizer", "file", "split", "stream", "artifact"]
# What opens an output. `metrics` is for one that writes nothing but metrics.
Reader = Literal[
    "snapshot", "tokenizer", "bundle", "windows", "stream", "sft", "shards", "held_out", "metrics"
]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stanza of dvc.yaml, which runs stages/NAME.py. In a path, `{name}` is the name of the entry."""

    name: str
    reads: Mapping[str, Role] = field(default_factory=dict)  # by setting: one value, a list, or mapping keys
    deps: tuple[str, ...] = ()  # that no setting names
    outs: tuple[str, ...] = ()
    has_metrics: bool = True
    plots: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by path, DVC's options
    ignores: tuple[str, ...] = ()  # settings that don't rerun it
    also_uses: tuple[str, ...] = ()  # other sections that do
    trains: bool = False  # its output is trained on, so it reads `held_out`
    ordered: str | None = None  # a mapping whose order decides the bytes


@dataclass(frozen=True, kw_only=True)
class Product:
    """What a user gets from an entry: the first output of its last stage."""

    name: str  # as the commands take it
    reader: Reader
    description: str = ""  # for the `artifacts` of dvc.yaml
    # What makes the report run again. A source's card and a set of shards' origins do so without a dep.
    reported: Literal["files", "settings", "no"] = "no"


@dataclass(frozen=True)
class Input:
    key: str  # dotted, from the top of params.yaml
    value: str
    role: Role
    is_written: bool = False  # whether params.yaml has the value at this key, where DVC can look it up

    @property
    def path(self) -> Path:
        return layout.snapshot_path(self.value) if self.role == "source" else Path(self.value)


@dataclass(frozen=True)
class Output:
    name: str  # raw/web, pretrained/gpt2, tokenizer, test, corpus, shards/pretrain...
    reader: Reader
    path: Path  # the metrics, where there is nothing else
    stage: str  # as DVC names it: ingest@web
    metrics: Path
    entry: "Entry"
    tokenizer: Path | None = None  # that made its ids
    origins: Path | None = None  # where they lie beside it; chat data holds its own


class Kind(Section):
    """The settings of one source or artifact."""

    STAGES: ClassVar[tuple[Stage, ...]]
    PRODUCT: ClassVar[Product | None] = None

    _key: str = ""

    @property
    def key(self) -> str:
        """The dotted key of these settings in params.yaml, such as `shards.web`, for errors to name."""
        return self._key

    def at(self, key: str) -> Self:
        """Record where these settings stand in params.yaml, and return them."""
        self._key = key
        return self

    def inputs(self, entry: "Entry", stage: Stage) -> Iterator[Input]:
        for setting, role in stage.reads.items():
            yield from self.named_by(entry.key, setting, role)

    def outputs(self, entry: "Entry") -> Iterator[Output]:
        if self.PRODUCT is None:
            return
        stage = self.STAGES[-1]
        metrics = layout.metrics_path(stage.name, entry.name)
        paths = [Path(out.format(name=entry.name)) for out in stage.outs]
        yield Output(
            self.PRODUCT.name.format(name=entry.name),
            self.PRODUCT.reader,
            next(iter(paths), metrics),
            f"{stage.name}@{entry.name}" if entry.name else stage.name,
            metrics,
            entry,
            next((each.path for each in entry.inputs() if each.key.endswith(".tokenizer")), None),
            next((path for path in paths if path.is_relative_to(layout.ORIGINS)), None),
        )

    def problems(self, entry: "Entry") -> Iterator[str]:
        """What is wrong between these settings and the others. It looks at no file."""
        yield from ()

    def remarks(self, entry: "Entry", stage: Stage) -> list[str]:
        """What else decides the stage's bytes. These words go in the command, for DVC alone."""
        return list(getattr(self, stage.ordered)) if stage.ordered else []

    def named_by(self, key: str, setting: str, role: Role) -> Iterator[Input]:
        *parents, last = setting.split(".")
        section = reduce(lambda inner, part: getattr(inner, part, None), parents, self)  # type: ignore[arg-type, return-value]
        value, key = getattr(section, last, None), f"{key}.{setting}"
        if isinstance(value, str):
            yield Input(key, value, role, last in section.model_fields_set)
        elif isinstance(value, dict):
            yield from (Input(f"{key}.{name}", name, role) for name in value)
        elif isinstance(value, list):
            yield from (Input(f"{key}.{index}", name, role) for index, name in enumerate(value))


@dataclass(frozen=True)
class Entry:
    """A section of params.yaml, or one named entry of a section that has several."""

    section: str  # sources.local
    name: str | None  # web
    settings: Kind
    params: "Params" = field(repr=False, compare=False)

    @property
    def key(self) -> str:
        return f"{self.section}.{self.name}" if self.name else self.section

    def inputs(self) -> list[Input]:
        found = (each for stage in self.settings.STAGES for each in self.settings.inputs(self, stage))
        return list(dict.fromkeys(found))


def order_of(options: Mapping[str, Any]) -> list[str]:
    """A remark that changes with the order of any mapping among these values, for code that can see it."""

    def orders(value: Any) -> Iterator[list[Any]]:
        if isinstance(value, dict) and len(value) > 1:
            yield list(value)
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from orders(inner)

    found = list(orders([options[name] for name in sorted(options)]))
    return [f"order-{zlib.crc32(repr(found).encode()):08x}"] if found else []


# A snapshot, and its card among those of all sources.
SOURCE_OUTS = ("data/raw/{name}", "data/cards/sources/{name}.json")
SOURCE = Product(name="raw/{name}", reader="snapshot")
