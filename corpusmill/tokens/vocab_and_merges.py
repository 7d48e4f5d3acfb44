"""Make the tokenizer.json of a byte-level BPE that was saved as vocab.json and merges.txt."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import read_json
from corpusmill.core.markers import USUAL_NAMES

# The two files don't say how text is split. These classes of `transformers` split it as GPT-2 does.
_GPT2_LIKE = ("GPT2", "GPTNeoX", "Roberta", "Bart", "Longformer", "LED", "Deberta", "CodeGen", "Whisper")
_USUAL_MARKERS = (*(name for names in USUAL_NAMES.values() for name in names), "<unk>", "<|unk|>", "<mask>")
_MOST_SPARE_ENTRIES = 8  # that are no markers either; RoBERTa pads its vocabulary with three


def joined_definition(folder: Path, config: dict[str, Any]) -> bytes:
    """`config` is the folder's tokenizer_config.json, with its special_tokens_map.json."""
    saved_as = str(config.get("tokenizer_class", "GPT2"))
    if not saved_as.startswith((*_GPT2_LIKE, "PreTrained")):
        raise _unusable(folder, f"a {saved_as} does not split text as GPT-2 does")
    vocab = read_json(folder / "vocab.json")
    try:
        if not vocab.keys() >= set(byte_characters()[0x20:0x7F]) or any(
            name.endswith("</w>") for name in vocab
        ):
            raise ValueError("its entries are not those of a byte-level BPE")
        lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
        lines = [line.strip(" \t") for line in lines]
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        added = _added_tokens(folder, config)
        made = {*byte_characters(), *map("".join, merges), *added}
        if sum(name not in made and name[:1] not in "<[" for name in vocab) > _MOST_SPARE_ENTRIES:
            raise ValueError("no merge makes many of the entries, so merges.txt may be cut off")
        # In the model too, or `tokenizers` would number them afresh.
        tokenizer = Tokenizer(models.BPE(vocab | {name: token for name, (token, _) in added.items()}, merges))
    except CorpusmillError:
        raise
    except Exception as error:  # the compiled library raises bare Exceptions
        raise _unusable(folder, first_line(error)) from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    named = [*(value for key, value in config.items() if key.endswith("_token")), *_listed(config)]
    markers = [*(name for name in named if isinstance(name, str)), *(n for n in _USUAL_MARKERS if n in vocab)]
    special = {name: is_special for name, (_, is_special) in added.items()} | dict.fromkeys(markers, True)
    tokenizer.add_tokens(
        [AddedToken(name, special=value, normalized=False) for name, value in special.items()]
    )
    return str(tokenizer.to_str()).encode()


def _added_tokens(folder: Path, config: dict[str, Any]) -> dict[str, tuple[int, bool]]:
    """Each one's id, and whether it is marked as special."""
    older = read_json(file) if (file := folder / "added_tokens.json").is_file() else {}
    newer = config.get("added_tokens_decoder", {})
    return {name: (token, False) for name, token in older.items()} | {
        entry["content"]: (int(token), bool(entry.get("special"))) for token, entry in newer.items()
    }


def _listed(config: dict[str, Any]) -> list[Any]:
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    entries = listed.values() if isinstance(listed, dict) else listed
    return [entry.get("content") if isinstance(entry, dict) else entry for entry in entries]


def _unusable(folder: Path, reason: str) -> CorpusmillError:
    return CorpusmillError(
        f"The vocab.json and merges.txt in {folder.as_posix()} can't be used ({reason}). Load the folder "
        "with `AutoTokenizer`, and call `save_pretrained` to give it a tokenizer.json."
    )
