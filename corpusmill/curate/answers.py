"""Judge the answers of chats: what the assistant says, and is trained on.

A chat fails if any of its answers does. The patterns run in Arrow's RE2, in linear time on any text. Those
that have words know only English.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import has_role, table_of
from corpusmill.chat.cleaning import chats_in
from corpusmill.core.arrays import Flags, Ids, as_text_array, scramble, to_booleans, to_flags, to_numpy
from corpusmill.core.documents import CHAT
from corpusmill.curate.minhash import find_repeats
from corpusmill.curate.parts import lengths_of, matching
from corpusmill.curate.step import QUOTED_CHARS, Batch, Failure, Findings, found
from corpusmill.matching.ngrams import runs_of, small_batches, words_of

# Some templates open the reasoning in the prompt, so an answer may only close it.
_REASONING = r"(?s)^.*?</think>|<think>.*?</think>"
_CALL = r"(?s)<tool_call>.*?</tool_call>"
_CODE = r"(?s:```.*?(?:```|$)|~~~.*?(?:~~~|$))"

_UNABLE = (
    r"\bI(?:['’]m| am)? (?:\w+ly |just |still )?(?:can['’]?t|cannot|can not|won['’]t|will not|unable to"
    r"|not (?:able|allowed|permitted|programmed|going|willing) to|not (?:capable of|comfortable)"
    r"|(?:do not|don['’]t) have (?:the (?:ability|capability) to|access to))"
    r"(?: be able to)?(?: \w+ly)?"
)
_SERVICE = (
    r"(?:assist|provid|comply|fulfil|perform|answer|generat|creat|writ|shar|disclos|discuss|engag|participat"
    r"|support|promot|endors|condon|complet|access|brows|offer|produc|satisfy)\w*"
    r"|help(?: you| with|[.,!])|do (?:that|this|so)\b|give (?:you|out|\w+ advice)"
)
_DECLINES = (
    rf"(?:{_UNABLE}|\bI refuse to) (?:{_SERVICE})|\bI (?:must|have to) (?:\w+ly )?(?:decline|refuse)"
    r"|\bI (?:do not|don['’]t) have (?:the (?:ability|capability) to|(?:\w+ ){0,3}access to)"
    rf"|\bas an AI\b[^.\n]{{0,60}}{_UNABLE}"
)
# A quotation or a colon before it shows that someone else speaks, as in a letter that was asked for.
_REFUSAL = rf'(?i)^[^"“:\n]*?(?P<found>(?:{_DECLINES})[^.\n]*)'
_OPENING_CHARS = 250  # in which a refusal must stand
_REFUSAL_CHARS = 450  # A longer answer has more to say, unless it is about why it would be wrong to help.
_OBJECTS = r"(?i)ethical|illegal|harmful|appropriate|offensive|privacy|guidelines|against my|responsible AI"
_TURN = r"(?:however|but|that said|nevertheless|still|instead|though)"
_MERE_OFFER = (
    rf"(?i)\b{_TURN},? (?:I can (?:\w+ly )?(?:help|assist)|I(?:['’]m| am|['’]d| would)|if |please|feel free)"
)
_GOES_ON = rf"(?is)(?:{_DECLINES}).*(?:\b{_TURN}\b,? [a-z]|\bhere(?:['’]s| is| are)\b|```)"
_ASKS_FOR_MORE = (
    r"(?i)(?:(?:could|can) you(?: please)?|please) (?:provide|specify|clarify|confirm|tell|give|share)"
)

_FULL_STOP = r"""\pL{2}[.!?]["”')*]*"""
# The writer uses full stops: in the last line, or at the end of a long one before it.
_USES_STOPS = rf"(?:{_FULL_STOP} |[^\n]{{100}}{_FULL_STOP}\s*\n)[^\n]*$"
_NO_PROSE = r"[|\t{}<>=\\#@]|://|^    "  # a table, code, a formula, a tag or an address
# An item of a list, a short line, a labelled value, a title, and a quotation with its author.
_NEEDS_NO_STOP = (
    r"^\s*(?:[-*+•]|\(?\w{1,3}[.)] |\[\d+\]|.{0,30}$|[^.:]{1,40}: [^.]*$)"
    r"""|^(?:(?:\P{Ll}\S*|\S{1,4})(?: +|$))+$|[.!?]["”]? ?[-–—~] ?\p{Lu}"""
)
_DANGLING = r"(?:\p{Ll}+,? +){3}(?:the|and|or|because|such as|including|their|its|your)$"
_SHORTEST_CUT = 200  # characters. People often end a short answer without a full stop.

_LOOP_NGRAM = 6  # words
_LOOP_TIMES, _LOOP_WORDS = 4, 24  # A loop says the same so many times in a row, and is at least so long.
# Code, indented lines, a table's rows and figures repeat by right.
_MAY_REPEAT = rf"{_CODE}|(?m:^(?:    |.*(?:\|.*\||\t)).*)|(?:\d+[^\pL\d]+){{8,}}"
_LIST_NUMBER = r"(?m)^ *\d+[.)] "  # which would hide a loop

_ASSISTANTS = (
    r"Chat ?GPT|GPT-?[345][\w.]*|Open ?Assistant|Vicuna|ChatGLM|Qwen|Tongyi Qianwen|DeepSeek|InternLM"
    r"|ERNIE Bot|Bing Chat|(?:Microsoft|GitHub) Copilot|Meta AI|Google (?:Bard|Assistant)|SmolLM\d?|StableLM"
)
_ALSO_NAMES = (
    r"Claude|Gemini|Gemma|Bard|L[Ll]a[Mm][Aa]|Mistral|Grok|Kimi|Phi|Alpaca|Koala|Dolly|Falcon|Copilot"
)
_LABS = (
    r"(?:Open ?AI|Anthropic|(?:Google )?DeepMind|Mistral AI|Meta AI|xAI|DeepSeek|Alibaba|Moonshot|Zhipu|LAION"
    r"|LMSYS|Large Model Systems Organization|Cohere|Google|Meta|Microsoft|Baidu|Databricks|Hugging ?Face)\b"
)
_I_AM = r"(?i:\bI['’]m|\bI am|\bmy name is|\bcall me)(?: called| named| known as)?"
_AS = r"(?:^|[.!?] |but )[Aa]s"
_MACHINE = r"(?:AI|(?i:artificial intelligence|language model|assistant|chat ?bot))\b"
_MADE = r"(?:(?:creat|develop|train|design|programm|fine-?tun)ed|made|built)"
_BY_LAB = rf"{_MADE}(?: and \w+)? (?:by|at) (?:\w+ ){{0,4}}?{_LABS}"
_A_MACHINE = rf"(?:an?|the|your) [\w -]{{0,30}}{_MACHINE}"
_CLAIM = (
    rf"{_I_AM} (?:{_ASSISTANTS})(?:[,.!]|$| and I\b| an?\b)"
    rf"|{_AS} (?:{_ASSISTANTS}), I\b"
    rf"|(?:{_I_AM}|{_AS}) (?:{_ASSISTANTS}|{_ALSO_NAMES})[\d .-]*, {_A_MACHINE}"
    rf"|(?:{_I_AM}|{_AS}) (?:[\w.-]+, )?{_A_MACHINE}[\w ,-]{{0,40}}?(?:{_BY_LAB}|from {_LABS})"
    rf"|\bI(?: was| am|['’]m| have been|['’]ve been) {_BY_LAB}"
    rf"|\b[Mm]y (?:creators?|developers?|makers?),? (?:is |are |at )?(?:\w+ ){{0,3}}?{_LABS}"
)
_QUOTATION = rf'{_CODE}|"[^"\n]*"|“[^”\n]*”'


@dataclass(frozen=True)
class Answers:
    """The answers of many chats, in one array."""

    document: Ids  # the place of each one's chat in the batch
    written: pa.Array  # with its reasoning, but without its calls
    said: pa.Array  # without either
    has_call: Flags


Verdict = tuple[Flags, Callable[[int], str]]  # the answers that fail, and what was found in one of them
AnswerRule = Callable[[Answers], Verdict]


def judge_answers(rules: Sequence[tuple[str, AnswerRule]], batch: Batch) -> Findings:
    """Fail the chats that have an answer which fails one of these rules, under that rule's reason."""
    answers = answers_of(batch.table)
    for reason, rule in rules if len(answers.document) else ():
        failed, describe = rule(answers)
        places = np.flatnonzero(failed)[::-1].tolist()  # backwards, so that a chat's first failure stands
        firsts = {int(answers.document[place]): describe(place) for place in places}
        yield Failure(reason, np.isin(np.arange(len(batch)), list(firsts)), found(firsts.__getitem__))


def answers_of(documents: pa.Table) -> Answers:
    """Gather the turns that are targets. A pair's chosen side counts too, where it is stored apart."""
    chats = chats_in(documents)[0]
    lists, owners = chats["turns"].combine_chunks(), np.arange(len(documents))
    rows = pc.indices_nonzero(pc.match_substring(chats[CHAT].combine_chunks(), '"chosen"')).to_pylist()
    cells = {row: json.loads(chats[CHAT][row].as_py()) for row in rows}
    if chosen := {row: cell["chosen"] for row, cell in cells.items() if "chosen" in cell}:
        lists = pa.concat_arrays([lists, table_of(list(chosen.values()))["turns"].combine_chunks()])
        owners = np.append(owners, list(chosen))
    turns = lists.flatten()
    is_target = to_flags(turns.field("train")) & has_role(turns, "assistant")
    texts = as_text_array(turns.field("content").filter(to_booleans(is_target)))
    written = _without(_CALL, texts, "</tool_call>")
    return Answers(
        owners[to_numpy(pc.list_parent_indices(lists))[is_target]],
        written,
        pc.utf8_trim_whitespace(_without(_REASONING, written, "</think>")),
        to_flags(pc.not_equal(written, texts)),
    )


def refuses(answers: Answers) -> Verdict:
    """Find the answers that open by declining, and then neither help nor ask for what they lack."""
    openings = pc.utf8_slice_codeunits(answers.said, 0, _OPENING_CHARS)
    failed = matching(openings, _REFUSAL) & ~answers.has_call
    texts = answers.said.filter(to_booleans(failed))
    helps = matching(pc.replace_substring_regex(texts, _MERE_OFFER, ""), _GOES_ON)
    is_all = (lengths_of(texts) <= _REFUSAL_CHARS) | matching(openings.filter(to_booleans(failed)), _OBJECTS)
    failed[failed] = is_all & ~helps & ~matching(texts, _ASKS_FOR_MORE)
    return failed, _quoting(openings, _REFUSAL, failed)


def is_short(least: int, answers: Answers) -> Verdict:
    lengths = lengths_of(answers.said)
    return (lengths < least) & ~answers.has_call, lambda place: f"{lengths[place]} characters"


def is_unfinished(answers: Answers) -> Verdict:
    """Find the answers that stop within a sentence of prose, or within their reasoning."""
    said = answers.said
    # Only scripts with case are judged, since several of the others have no full stops.
    failed = matching(said, r"\p{Ll},?$") & ~answers.has_call
    texts = said.filter(to_booleans(failed))
    lines = pc.replace_substring_regex(texts, r"(?s)^.*\n", "")
    is_prose = ~matching(lines, _NO_PROSE) & (to_numpy(pc.count_substring(texts, "```")) % 2 == 0)
    is_cut = (
        matching(texts, _USES_STOPS) & ~matching(lines, _NEEDS_NO_STOP) & (lengths_of(texts) >= _SHORTEST_CUT)
    )
    failed[failed] = is_prose & (is_cut | matching(texts, _DANGLING))
    failed |= to_flags(pc.starts_with(said, "<think>"))
    return failed, lambda place: "…" + said[place].as_py()[-QUOTED_CHARS:]


def loops(answers: Answers) -> Verdict:
    """Find the answers that say the same words several times in a row, in their reasoning or after it."""
    marked = pc.replace_substring_regex(answers.written, _MAY_REPEAT, "\0")
    parts = pc.split_pattern(pc.replace_substring_regex(marked, _LIST_NUMBER, ""), "\0")
    periods, times = np.concatenate([_loops_in(texts) for texts in small_batches(parts.flatten())], axis=1)
    owners = to_numpy(pc.list_parent_indices(parts))
    failed = np.isin(np.arange(len(parts)), owners[times > 0])
    quotes = {owners[at]: f"{times[at]} times in a row: {periods[at]} words" for at in np.flatnonzero(times)}
    return failed, quotes.__getitem__


def _loops_in(texts: pa.Array) -> Ids:
    """Return two rows: how many words each text's first loop repeats, and how often. Without one, 0."""
    ngrams = words_of(texts).shingles(_LOOP_NGRAM)
    repeats = find_repeats(ngrams.hashes + scramble(ngrams.rows().astype(np.uint64)))
    # Within a loop, each n-gram was last seen the same number of words ago.
    ago = np.zeros(len(ngrams.hashes) + 2, np.int64)
    ago[repeats.laters + 1] = np.diff(repeats.places)[~repeats.is_first[1:]]
    starts, ends = runs_of((ago[1:] == ago[:-1]) & (ago[1:] > 0))
    periods = ago[starts]
    lengths = ends - starts + _LOOP_NGRAM + periods
    is_loop = (lengths >= _LOOP_TIMES * periods) & (lengths >= _LOOP_WORDS)
    looping, firsts = np.unique(ngrams.text_at(starts[is_loop]), return_index=True)
    rows = np.zeros((2, len(texts)), np.int64)
    rows[:, looping] = np.stack([periods, lengths // periods])[:, is_loop][:, firsts]
    return rows


def names_another_author(answers: Answers) -> Verdict:
    """Find the answers that claim to be a known assistant, or to be made by its maker, outside quotations."""
    failed = matching(answers.said, _CLAIM)
    suspects = to_booleans(failed)
    unquoted = pc.replace_substring_regex(answers.said.filter(suspects), _QUOTATION, "…")
    failed[failed] = matching(unquoted, _CLAIM)
    texts = pc.replace_with_mask(answers.said, suspects, unquoted)
    return failed, _quoting(texts, f"(?P<found>{_CLAIM})", failed)


def _without(pattern: str, texts: pa.Array, sign: str) -> pa.Array:
    """Remove a pattern from the texts that have its sign, which is far quicker to find."""
    suspect = pc.match_substring(texts, sign)
    return pc.replace_with_mask(
        texts, suspect, pc.replace_substring_regex(texts.filter(suspect), pattern, "\n")
    )


def _quoting(texts: pa.Array, pattern: str, failed: Flags) -> Callable[[int], str]:
    """Return what the group `found` of a pattern matches in each failed text, by the text's place."""
    quotes = pc.extract_regex(texts.filter(to_booleans(failed)), pattern).field("found").to_pylist()
    by_place = dict(zip(np.flatnonzero(failed).tolist(), quotes, strict=True))
    return lambda place: by_place[place].strip(".,!? ")[:QUOTED_CHARS]
