"""Join dialogue and prose into one token stream, with the end-of-text id after each document."""

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import load_scored, load_tokenizer, read_documents, repeat_sources, save_stream


def main() -> None:
    params = load_params()
    settings, held_out = present(params.communication, "communication"), load_scored(params)
    documents = read_documents(settings.sources, held_out)
    tokenizer = load_tokenizer(settings.tokenizer, sample=documents.sample())

    documents = documents.drop_short(settings.min_chars).name_roles(settings.template)
    encoded = documents.cut(settings.max_chars).drop_repeats().encode_with_eos(tokenizer, settings.key)
    stream = repeat_sources(encoded, settings.sources)

    metrics = save_stream(stream, layout.COMMUNICATION, tokenizer, settings)
    write_metrics(metrics | held_out.as_metrics(), "communication")


if __name__ == "__main__":
    run_stage(main)
