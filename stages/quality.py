"""Add the project's own code and docs, or any other sources, to a base stream, and shuffle."""

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    load_scored,
    load_tokenizer,
    read_base,
    read_documents,
    repeat_sources,
    save_stream,
    shuffle_documents,
    shuffle_tokens,
)


def main() -> None:
    params = load_params()
    settings, held_out = present(params.quality, "quality"), load_scored(params)
    documents = read_documents(settings.sources, held_out)
    tokenizer = load_tokenizer(settings.tokenizer, sample=documents.sample())

    base = read_base(settings.base, tokenizer, held_out)
    documents = documents.name_roles(settings.template).add_file_headers()
    code_and_docs = documents.encode_with_eos(tokenizer, settings.key)
    stream = base + repeat_sources(code_and_docs, settings.sources)
    if settings.shuffle == "documents":
        stream = shuffle_documents(stream, tokenizer.eos_id, settings.seed)
    elif settings.shuffle == "tokens":
        stream = shuffle_tokens(stream, settings.seed)

    metrics = save_stream(stream, layout.QUALITY, tokenizer, settings)
    write_metrics(metrics | held_out.as_metrics(), "quality")


if __name__ == "__main__":
    run_stage(main)
