"""Write a source as the token files of nanoGPT, llm.c or Megatron, or as nanochat's text files."""

from corpusmill.stage import entry, layout, load_params, run_stage, write_metrics
from corpusmill.steps import Layout, load_held_out, load_tokenizer, open_source, write_shards


def main(name: str) -> None:
    params = load_params()
    settings, folder = entry(params.shards, "shards", name), layout.shards_path(name)
    source = open_source(settings.source)
    tokenizer = load_tokenizer(settings.tokenizer, sample=source.sample())
    chats = None
    if settings.template:
        from corpusmill.steps import chat_encoder

        chats = chat_encoder(settings, [source])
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
