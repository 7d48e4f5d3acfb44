"""The published templates that TRL ships, and chats for them. `python -m tests.chat.published` tries all."""

import json
import re
import sys
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from corpusmill.chat.chat import table_of
from corpusmill.chat.encoder import ChatEncoder, template_named
from corpusmill.chat.forms import Form
from corpusmill.chat.jinja import reference_for
from corpusmill.chat.layouts import read_chat
from corpusmill.chat.rendering import alias_markers
from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens.tokenizer import load_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # added tokens, but no special ones
_MARKER = re.compile(
    r"""<[|｜][^<>\s'"{}]+>|<\w+\|>|<\|"\|>|<(?:start|end)_of_\w+>|</?s>|\[/?[A-Z_]{4,}\]|</?assistant>|<SPECIAL_\d+>"""
)


def user(text):
    return {"role": "user", "content": text}


def answer(text, *calls, **fields):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **fields}


def call(number, arguments):
    function = {"name": "add", "arguments": arguments}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"abcdefgh{number}", "name": "add"}


SYSTEM = {"role": "system", "content": "Psystem"}
_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "Pabout"}},
    "required": ["a"],
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Ptool", "parameters": _PARAMETERS}}]
# Words of prompts start with P, those of answers with A, and those of reasoning with R.
CHATS = {
    "plain": [user("Pone"), answer("Aone")],
    "system": [SYSTEM, user("Pone"), answer("Aone"), user("Ptwo"), answer("Atwo")],
    "spaces": [user(" Pone \n"), answer("\n Aone  \n"), user("Ptwo\t"), answer("<table> Atwo ")],
    "reasoning": [
        user("Pone"),
        answer("Aone", reasoning_content="Rone"),
        user("Ptwo"),
        answer("Atwo", thinking="Rtwo"),
    ],
    "think text": [user("Pone"), answer("<think>Rone</think>Aone")],
    "tools unused": [SYSTEM, user("Pone"), answer("Aone")],
    "tools dict": [user("Pone"), answer("", call(1, {"a": "Aone"}))],
    "tools string": [
        user("Pone"),
        answer(None, call(1, '{"a":"Aone"}')),
        result(1, "Presult"),
        answer("Atwo"),
    ],
    "tools parallel": [
        *(SYSTEM, user("Pone"), answer(None, call(1, {"a": "Aone"}), call(2, {"a": "Atwo"}))),
        *(
            result(1, "Presult"),
            result(2, '{"b": "Pother"}\n'),
            answer("Athree"),
            user("Ptwo"),
            answer("Afour"),
        ),
    ],
    "tools reasoning": [
        *(user("Pone"), answer(None, call(1, {"a": "Aone"}), reasoning_content="Rone"), result(1, "Presult")),
        *(
            answer(None, call(2, {"a": "Atwo"})),
            result(2, "Pother"),
            answer("Athree", reasoning_content="Rtwo"),
        ),
    ],
    "tools text": [
        user("Pone"),
        answer("Rsaid", call(1, {"a": "Aone"})),
        result(1, "Presult"),
        answer("Atwo"),
    ],
}
ROWS = {name: {"messages": chat, "tools": TOOLS if "tools" in name else None} for name, chat in CHATS.items()}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def write_tokenizer(folder, templates, *, special=False):
    """A tokenizer of bytes and a few merges, with the markers that these templates write."""
    merges = [("Ċ", "Ċ"), ("Ġ", "A"), ("o", "n"), ("on", "e")]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = {"<s>", "</s>", *(marker for text in templates for marker in _MARKER.findall(text))}
    if "'<|' +" in templates[0] or '"<|" +' in templates[0]:
        markers |= {"<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"}
    tokenizer.add_special_tokens(sorted(markers))
    tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in ORDINARY])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "tokenizer_class": "TokenizersBackend",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(templates[0], "utf-8")
    return folder


def reference_forms(row):
    """The row's messages as they are meant, and with each change that a caller of the template might make."""
    for parts in (False, True):
        for as_string in (False, True):
            for empty in (None, ""):
                messages = json.loads(json.dumps(row["messages"]))
                for message in messages:
                    message["content"] = empty if message["content"] is None else message["content"]
                    if parts and message["content"] is not None:
                        message["content"] = [{"type": "text", "text": message["content"]}]
                    for function in (one["function"] for one in message.get("tool_calls", ())):
                        if isinstance(function["arguments"], str) != as_string:
                            function["arguments"] = (json.dumps if as_string else json.loads)(
                                function["arguments"]
                            )
                yield messages


def expected(reference, row):
    """The first form that the reference writes with every word, or why there is none."""
    why = "reference_fails"
    for messages in reference_forms(row):
        try:
            text = reference.apply_chat_template(messages, tools=row["tools"], tokenize=False)
        except Exception:
            continue
        if (
            all(word in text for word in words(row, "PA"))
            and "'type': 'text'" not in text
            and '\\"a\\"' not in text
        ):
            return messages
        why = "reference_omits"
    return why


def words(value, initials):
    return re.findall(
        rf"(?<![a-zA-Z])[{initials}](?:one|two|three|four|system|result|other)",
        str(value).replace("\\n", " "),
    )


def outcomes(name, folder, *, special=False):
    """For each chat: `equal`, or what happened instead. Faults start with `WRONG`."""
    rewrite = FOLDER / f"{name}_training.jinja"
    rewrite = rewrite.read_text("utf-8") if rewrite.exists() else None
    tokenizer = load_tokenizer(write_tokenizer(folder / name, [source_of(name)], special=special), fast=False)
    markers = alias_markers(tokenizer, "sft")
    try:
        encoder = ChatEncoder(template_named("tokenizer", markers, {}, Form(0)), markers)
    except CorpusmillError as error:
        return dict.fromkeys(ROWS, "no_end" if "no special token ends" in str(error) else f"WRONG: {error}")
    encoded = encoder.encode(_chats())
    kept = dict(zip(encoded.rendered.rows.tolist(), range(len(ROWS)), strict=False))
    found = {}
    reference = reference_for(tokenizer)
    for number, (case, row) in enumerate(ROWS.items()):
        messages = expected(reference, row)
        if number not in kept:
            found[case] = messages if isinstance(messages, str) else encoded.rendered.failures[number]
            continue
        ids, mask = _example(encoded, kept[number])
        found[case] = _judge(reference, row, messages, ids, mask, rewrite)
    return found


@cache
def _chats():
    chats = map(read_chat, ROWS.values())
    return table_of([json.loads(chat.extra or "{}") | {"turns": chat.turns} for chat in chats])


def _example(encoded, index):
    first, last = encoded.tokens.offsets[index : index + 2]
    spans = list(zip(encoded.starts, encoded.stops, strict=True))
    return encoded.tokens.ids[first:last].tolist(), [
        int(any(a <= n < z for a, z in spans)) for n in range(first, last)
    ]


def _judge(reference, row, messages, ids, mask, rewrite):
    if (
        isinstance(messages, str)
        or ids != reference.apply_chat_template(messages, tools=row["tools"])["input_ids"]
    ):
        return f"WRONG ids: {reference.decode(ids)!r}"
    targets = reference.decode([token for token, on in zip(ids, mask, strict=True) if on])
    others = reference.decode([token for token, on in zip(ids, mask, strict=True) if not on])
    if words(targets, "P") or words(others, "AR") or "Ptool" in targets or re.search(r"[>|]user\b", targets):
        return f"WRONG targets: {targets!r}"
    # The first answer starts where the generation prompt ends, as far as the chat has that prompt.
    first = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    asked = reference.apply_chat_template(messages[:first], tools=row["tools"], add_generation_prompt=True)[
        "input_ids"
    ]
    if ids[: len(asked)] == asked and mask.index(1) < len(asked):
        return f"WRONG start: {targets!r}"
    if rewrite is None:
        return "equal"
    try:
        theirs = reference.apply_chat_template(
            messages, tools=row["tools"], chat_template=rewrite, return_assistant_tokens_mask=True
        )
    except Exception:
        return "equal"
    if theirs["input_ids"] != ids:
        return "equal, and the rewrite has other ids"
    apart = [
        (token, on)
        for token, on, their in zip(ids, mask, theirs["assistant_masks"], strict=True)
        if on != their
    ]
    ours, theirs = (reference.decode([token for token, on in apart if on == side]) for side in (1, 0))
    if not apart:
        return "equal, and so is the rewrite's mask"
    if not (ours + theirs).strip():
        return "equal, and so is the rewrite's mask but for white space"
    return f"equal, but only we train on {ours!r} and only the rewrite on {theirs!r}"


if __name__ == "__main__":
    counts = Counter()
    with TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or NAMES:
            for case, outcome in outcomes(name, Path(scratch)).items():
                counts[outcome.partition(" only")[0].partition(":")[0]] += 1
                if outcome.startswith(("WRONG", "template_", "equal, but")):
                    print(name, case, outcome, sep=" | ")
    print(json.dumps(counts, indent=1))
