"""Checks of the trained tokenizer and the published ones."""

from corpusmill.audit.verify.outcome import expect
from corpusmill.audit.verify.subject import Check, Subject, compare, expect_setting


def intact(subject: Subject) -> str:
    return f"a tokenizer of {subject.tokenizer.vocab_size} entries"


def recorded_hash(subject: Subject) -> str:
    compare(subject.metrics_path, subject.metrics, subject.tokenizer.as_metrics())
    return f"it has the recorded hash, {subject.tokenizer.sha256[:12]}"


def vocabulary(subject: Subject) -> str:
    settings, tokenizer = subject.settings, subject.tokenizer
    if settings.vocab_size != "auto":
        expect_setting("tokenizer.vocab_size", settings.vocab_size, tokenizer.vocab_size)
    due = {name: token for token, name in enumerate(settings.special_tokens)}
    expect(tokenizer.markers == due, "Its special tokens are not tokenizer.special_tokens, from id 0 on.")
    # We could guess them from their names, but AutoTokenizer would load without them.
    for role in ("pad", "bos", "eos", "unk"):
        is_named = f"<|{role}|>" not in due or tokenizer.config.get(f"{role}_token") == f"<|{role}|>"
        expect(is_named, f"tokenizer_config.json doesn't name <|{role}|> as its {role}_token.")
    return f"{len(due)} special tokens come first, as set"


def round_trip(subject: Subject) -> str:
    tokenizer = subject.tokenizer
    # With every byte that UTF-8 can hold.
    characters = map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000)])
    text = "".join(characters) + " The words  of\r\na text. " + " ".join(tokenizer.markers)
    ids = tokenizer.encode([text]).ids
    expect(tokenizer.decode(ids) == text, "A text changes when it is encoded and decoded.")
    return "a text with every byte comes back unchanged"


PRETRAINED: dict[str, Check] = {"intact": intact, "hash": recorded_hash}
TRAINED: dict[str, Check] = {"vocabulary": vocabulary, "round_trip": round_trip}
