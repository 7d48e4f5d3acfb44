"""Train the byte-level BPE, and compare it with GPT-2's."""

from functools import cache

from corpusmill.core.errors import budget_missed
from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.bpe import bytes_per_token, train_tokenizer
from corpusmill.tokens.tokenizer import load_tokenizer


def main() -> None:
    params = load_params()
    settings = present(params.tokenizer, "tokenizer")
    source = open_snapshot(layout.snapshot_path(settings.source))
    training = source.head(settings.documents)
    if settings.documents is not None and len(training) < settings.documents:
        raise budget_missed("tokenizer.documents", settings.documents, len(training), "documents")
    held_out = len(training) < len(source)
    sample = source.sample(128, start=len(training) if held_out else 0)

    @cache
    def measure_gpt2() -> float:
        return bytes_per_token(load_tokenizer(layout.pretrained_path("gpt2")), sample)

    tokenizer, counts = train_tokenizer(
        training,
        layout.TOKENIZER,
        vocab_size=settings.vocab_size,
        special_tokens=settings.special_tokens,
        meanwhile=measure_gpt2,
    )
    metrics = {
        "source": settings.source,
        **tokenizer.as_metrics(),
        "documents": len(training),
        "training_tokens": int(counts.sum()),
        "unused_tokens": int((counts[len(settings.special_tokens) :] == 0).sum()),
        "measured_on": "held_out_text" if held_out else "training_text",
        "measured_documents": len(sample),
        "bytes_per_token": bytes_per_token(tokenizer, sample),
        "gpt2_bytes_per_token": measure_gpt2(),
    }
    write_metrics(metrics, "tokenizer")


if __name__ == "__main__":
    run_stage(main)
