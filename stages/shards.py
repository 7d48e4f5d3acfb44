"""Write a source as the token files of nanoGPT, llm.c or Megatron, or as nanochat's text files."""

from pathlib import Path

from corpusmill.artifacts.shard_formats import Layout
from corpusmill.artifacts.shards import write_shards
from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.params import load_params
from corpusmill.settings.sources import load_held_out
from corpusmill.stage import entry, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer


def main(name: str) -> None:
    params = load_params()
    settings, folder = entry(params.shards, "shards", name), layout.shards_path(name)
    source = open_snapshot(layout.snapshot_path(settings.source))
    tokenizer = load_tokenizer(settings.tokenizer, sample=source.sample())
    chats = None
    if settings.template:
        from corpusmill.chat.encoder import chat_encoder

        chats = chat_encoder(Path(settings.tokenizer), settings.template, [source], setting=f"shards.{name}")
    manifest = write_shards(
        source,
        tokenizer,
        folder,
        layout.origins_path(folder),
        layout=Layout(settings.format, tokenizer.vocab_size, settings.shard_tokens, settings.prefix),
        validation_tokens=settings.validation_tokens,
        train_tokens=settings.train_tokens,
        setting=f"shards.{name}",
        held_out=load_held_out(params),
        chats=chats,
        template=settings.template,
    )
    write_metrics(manifest, "shards", name)


if __name__ == "__main__":
    run_stage(main)
