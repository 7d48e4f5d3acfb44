"""Stream a whole source into a trainer's files, in bounded memory.

The validation part is the documents that are set aside for the set, or else the held-out ones of its lineage.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.artifacts.cards import CARD, shard_card
from corpusmill.artifacts.shard_encoder import ShardEncoder
from corpusmill.artifacts.shard_formats import (
    FORMAT_VERSION,
    FORMATS,
    MANIFEST,
    UINT16_IDS,
    ShardFolder,
    ShardPart,
)
from corpusmill.artifacts.streams import nothing_encoded
from corpusmill.artifacts.tokenizer_files import tokenizer_files
from corpusmill.artifacts.validation import count_as_used, held_out_text, set_aside_missed, validation_text
from corpusmill.chat.roles import chat_writer, warn_of_template_losses
from corpusmill.core import layout
from corpusmill.core.arrays import offsets_of
from corpusmill.core.bulk import Bulk
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.files import atomic_folder, file_hash, write_json
from corpusmill.core.origins import ORIGINS, origins_writer
from corpusmill.core.parallel import storage_map
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.matching.held_out import HeldOut, all_held_out, is_scored_reason
from corpusmill.mix.ids import MixIds
from corpusmill.settings.artifacts import ShardSettings
from corpusmill.settings.params import Params
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown, refuse_skipped_text, refuse_unknown

_ENOUGH_TO_SPARE = 100_000  # bytes of text, of which a twentieth gives a trainer more than a block of 1,024


def write_shards(
    source: Snapshot,
    tokenizer: Tokenizer,
    settings: ShardSettings,
    folder: Path,
    params: Params,
    held_out: HeldOut,
) -> dict[str, Any]:
    """Write the files and their origins, and return the manifest."""
    format = FORMATS[settings.format]
    if format.int32_from is None and tokenizer.vocab_size > UINT16_IDS:
        raise CorpusmillError(
            f"params.yaml: {settings.key}.format is {settings.format}, whose ids end at 65535, but "
            f"{tokenizer.path} has {tokenizer.vocab_size} entries. Use megatron, or a smaller tokenizer."
        )
    refuse_skipped_text(tokenizer, source)
    set_name = settings.key if settings.validation_tokens or settings.validation else "held_out"
    own = open_snapshot(layout.SET_ASIDE / set_name / settings.validation) if settings.validation else source
    validation = validation_text(set_name, own, params, held_out, tokenizer)
    if set_name == "held_out" and format.needs_validation:
        _refuse_unspared(source, settings, params, held_out)
    chats = chat_writer(
        settings.chat_template, tokenizer, [source, own] if settings.validation else [source], settings.key
    )
    stored = None if chats else MixIds.of(source, tokenizer)
    tokenizer.expect(0 if stored else source.manifest["text_bytes"])
    encoder, tally, checksums = ShardEncoder(tokenizer, format, chats), Tally(), dict[str, str]()
    origins, about = layout.origins_path(folder), tokenizer.as_metrics()
    with (
        atomic_folder(folder) as unfinished,
        origins_writer(origins, afterwards=lambda: {"sha256": checksums}, **about) as append_origins,
    ):
        shards = ShardFolder(unfinished.resolve(), settings, format.dtype(tokenizer.vocab_size))
        writer = _ShardWriter(shards, encoder, append_origins)
        held = {
            name: writer.held_out(text, name)
            for name, text in held_out_text(source, params, held_out).items()
        }
        splits = writer.splits(source, stored, validation, held_out, tally)
        _refuse_lost_anneal(source, tally, settings)
        if set_name != "held_out":
            used = splits["val"]["documents"]
            count_as_used(tally, 0 if settings.validation else used)
            tally.add(Tally(read=used, kept=used))
        if format.write_extras:
            format.write_extras(unfinished, tokenizer)
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "format": settings.format,
            "dtype": shards.dtype.name,
            "source": source.name,
            **about,
            "delimiter_id": tokenizer.eos_id,
            "template": chats.template if chats else None,
            **tally.as_metrics(),
            "unknown_tokens": writer.unknown_tokens,
            "splits": splits,
            **({"validation": "held_out"} if "val" in splits and set_name == "held_out" else {}),
            **({"held_out": held} if held else {}),
            **held_out.as_metrics(),
        }
        card = shard_card(settings, manifest, tokenizer)
        for name, content in (tokenizer_files(tokenizer, manifest["template"]) | {CARD: card}).items():
            (unfinished / name).write_bytes(content)
        checksums |= _checksums(unfinished, settings.key)
        manifest["sha256"] = checksums
        write_json(unfinished / MANIFEST, manifest)
    warn_of_template_losses(settings.key, tally, "`template: plain` writes all of a chat, as text.")
    if format.needs_validation and "val" not in splits:
        warn(
            f"{settings.key} has no validation part, and the trainer that reads {settings.format} needs one. "
            f"Set {settings.key}.validation_tokens, or have `held_out` take documents of its sources."
        )
    for warning in format.warnings(settings, manifest) if format.warnings else ():
        warn(warning)
    return manifest


@dataclass
class _ShardWriter:
    """The writer of one shard set. Each method writes files, and returns their entry in the manifest."""

    shards: ShardFolder
    encoder: ShardEncoder
    append_origins: Callable[[pa.Table], None]
    unknown_tokens: int = 0  # of the splits

    def splits(
        self, source: Snapshot, stored: MixIds | None, validation: Snapshot, held_out: HeldOut, tally: Tally
    ) -> dict[str, Any]:
        """Write the validation part, if there is one, and then the train part, which `tally` counts."""
        settings, key, splits = self.shards.settings, self.shards.settings.key, {}
        with closing(self.encoder.parts(validation, Tally(), key)) as encoded:
            if budget := settings.validation_tokens:
                missed = budget_missed if settings.validation else set_aside_missed
                wanted = self._up_to(encoded, budget, Tally(), partial(missed, f"{key}.validation_tokens"))
                splits["val"] = self._write("val", wanted)
            elif parts := _unless_empty(encoded):
                splits["val"] = self._write("val", parts)
            elif settings.validation or settings.format == "nanochat":  # which would validate on a train file
                raise CorpusmillError(
                    f"params.yaml: {key} needs a validation part, and {validation.name} gives it none. "
                    f"Set {key}.validation_tokens, or name other text in {key}.validation."
                )
        screen, most = held_out.screen_for(source), settings.most_document_tokens
        training = replace(self.encoder, screen=screen, most_tokens=most, stored=stored)
        with closing(training.parts(source, tally, key)) as encoded:
            if not (train := _unless_empty(encoded)):
                raise _nothing_left(source, self.encoder.tokenizer, tally, key)
            if settings.train_tokens is not None:
                missed = partial(budget_missed, f"{key}.train_tokens")
                train = self._up_to(train, settings.train_tokens, tally, missed)
            splits["train"] = self._write("train", train)
        tally.kept = splits["train"]["documents"]
        tally.read = tally.kept + tally.dropped.total()
        return splits

    def held_out(self, documents: Snapshot, name: str) -> dict[str, Any]:
        """Write one held-out source by itself, for a loss by domain."""
        (self.shards.path / "held_out").mkdir(exist_ok=True)
        tally = Tally()
        entry = self._write(f"held_out/{name}", self.encoder.parts(documents, tally, name))
        return entry | {"dropped": tally.as_metrics()["dropped"]}

    def _write(self, name: str, parts: Iterable[ShardPart]) -> dict[str, Any]:
        """Write one split or held-out source. Only a split has origins, and a limit on its unknown tokens."""
        counts, before = Counter(documents=0, tokens=0), self.unknown_tokens

        def counted(part: ShardPart) -> ShardPart:
            counts.update(documents=len(part.origins), tokens=part.tokens)
            if name in ("train", "val"):
                self.append_origins(part.origins.select(ORIGINS.names))
                self.unknown_tokens += part.unknown_tokens
            return part

        files = self.encoder.format.write(self.shards, name, map(counted, parts))
        setting = f"{self.shards.settings.key}.tokenizer"
        refuse_unknown(self.encoder.tokenizer, self.unknown_tokens - before, counts["tokens"], setting)
        return {**counts, **files}

    def _up_to(
        self, parts: Iterator[ShardPart], budget: int, tally: Tally, missed: Callable[..., CorpusmillError]
    ) -> Iterator[ShardPart]:
        """Yield documents up to and with the one that reaches the budget, and count the rest of its part."""
        spent = 0
        for part in parts:
            if spent + part.tokens >= budget:
                offsets = offsets_of(part.lengths)
                count = int(np.searchsorted(offsets, budget - spent))
                tally.drop("past_train_tokens", len(part.origins) - count)
                ids = part.ids.get()[: offsets[count]]
                unknown = count_unknown(self.encoder.tokenizer, ids)
                yield ShardPart(Bulk(ids), part.origins.slice(0, count), unknown)
                return
            spent += part.tokens
            yield part
            del part  # A huge document's ids are freed before the next is encoded.
        raise missed(budget, spent, "tokens")


def _unless_empty(parts: Iterator[ShardPart]) -> Iterator[ShardPart] | None:
    first = list(islice(parts, 1))
    # An iterator lets go of its list at the end, so the first part is freed once it is written.
    return chain(iter(first), parts) if first else None


def _refuse_unspared(source: Snapshot, settings: ShardSettings, params: Params, held_out: HeldOut) -> None:
    """Stop if `held_out: auto` could spare no document, though the text is enough for a validation part."""
    asked = params.held_out_of(settings.source)
    if asked and not held_out.snapshots.keys() & asked and source.manifest["text_bytes"] >= _ENOUGH_TO_SPARE:
        raise CorpusmillError(
            f"params.yaml: {settings.key} needs a validation part, but held_out.{asked[0]} can spare none of "
            "its few, long documents. Put each in a text file of its own and set section_chars on its "
            f"source, or remove held_out.{asked[0]} to write only a train part."
        )


def _refuse_lost_anneal(source: Snapshot, tally: Tally, settings: ShardSettings) -> None:
    read = tally.read - tally.noted["extra_sections"]
    is_cut = settings.train_tokens and (read < len(source) or tally.dropped["past_train_tokens"])
    if is_cut and "anneal" in source.manifest:
        raise CorpusmillError(
            f"params.yaml: {settings.key}.train_tokens cuts off the end of {source.name}, which is its "
            "anneal. Remove it, and set the budget on the mix."
        )


def _checksums(folder: Path, label: str) -> dict[str, str]:
    """Return the SHA-256 of every file in the folder."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    found, checksums = {}, storage_map(file_hash, (folder.resolve() / name for name in names))
    with progress(f"{label} checksums", total=len(names), unit="file") as bar:
        for name, checksum in zip(names, checksums, strict=True):
            found[name] = checksum
            bar.update()
    return found


def _nothing_left(source: Snapshot, tokenizer: Tokenizer, tally: Tally, setting: str) -> CorpusmillError:
    if tally.dropped["no_tokens"]:
        return nothing_encoded(f"{setting}.tokenizer", tokenizer)
    if reasons := sorted(reason for reason in +tally.dropped if not is_scored_reason(reason)):
        return CorpusmillError(
            f"params.yaml: {setting}.template can write none of the chats of {source.name} "
            f"({', '.join(reasons)}). Choose another template."
        )
    return all_held_out(source.name)
