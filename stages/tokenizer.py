"""Train the byte-level BPE, and compare it with GPT-2's if the project has that."""

from functools import cache

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    Tally,
    budget_missed,
    bytes_per_token,
    load_held_out,
    load_tokenizer,
    open_source,
    train_tokenizer,
)


def main() -> None:
    params = load_params()
    settings, held_out, drops = present(params.tokenizer, "tokenizer"), load_held_out(params), Tally()
    source = open_source(settings.source)
    training = held_out.keep_out(source, drops, head=settings.documents)
    if settings.documents is not None and len(training) < settings.documents:
        raise budget_missed("tokenizer.documents", settings.documents, len(training), "documents")
    read = len(training) + drops.read
    has_unseen = read < len(source)
    sample = source.sample(128, start=read) if has_unseen else training.sample(128)

    @cache
    def measure_gpt2() -> dict[str, float]:
        if "gpt2" not in params.pretrained:
            return {}
        gpt2 = load_tokenizer(layout.pretrained_path("gpt2"), fast=False)
        return {"gpt2_bytes_per_token": bytes_per_token(gpt2, sample)}

    tokenizer, counts = train_tokenizer(
        training,
        layout.TOKENIZER,
        vocab_size=settings.most_entries,
        may_be_smaller=settings.vocab_size == "auto",
        special_tokens=settings.special_tokens,
        split=settings.split,
        meanwhile=measure_gpt2,
        fast=False,  # starting gigatoken takes longer than encoding the sample without it
    )
    metrics = {
        "source": settings.source,
        **tokenizer.as_metrics(),
        "documents": len(training),
        "training_tokens": int(counts.sum()),
        "unused_tokens": int((counts[len(settings.special_tokens) :] == 0).sum()),
        "measured_on": "held_out_text" if has_unseen else "training_text",
        "measured_documents": len(sample),
        "bytes_per_token": bytes_per_token(tokenizer, sample, split=settings.split),
        **measure_gpt2(),
    }
    if held_out:
        metrics |= {"dropped": drops.as_metrics()["dropped"], **held_out.as_metrics()}
    write_metrics(metrics, "tokenizer")


if __name__ == "__main__":
    run_stage(main)
