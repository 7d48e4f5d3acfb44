"""Build the ASCII vocab bundle: a letters-only BPE over folded text, with token and pair priors."""

import numpy as np

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    SPECIAL_TOKENS,
    Tally,
    learn_vocabulary,
    load_held_out,
    open_source,
    pair_statistics,
    read_tokens,
    read_words,
    token_statistics,
    write_bundle,
)


def main() -> None:
    params = load_params()
    settings, held_out, drops = present(params.vocab_bundle, "vocab_bundle"), load_held_out(params), Tally()
    source = open_source(settings.source)
    snapshot = held_out.keep_out(source, drops, head=settings.max_examples)
    words, learning = read_words(
        snapshot, characters=settings.bpe_train_chars, max_examples=settings.max_examples
    )
    vocabulary = learn_vocabulary(words, size=settings.vocab_size)
    tokens, pairs, counting = read_tokens(
        snapshot, vocabulary, words, learning, tokens=settings.final_token_budget
    )
    token_stats = token_statistics(tokens, clip=settings.token_prior_clip)
    pair_stats = pair_statistics(
        pairs,
        min_count=settings.min_pair_count,
        clip=settings.pair_prior_clip,
        baseline=settings.pair_prior_baseline,
    )
    write_bundle(
        layout.VOCAB_BUNDLE,
        vocabulary,
        token_stats,
        pair_stats,
        source=snapshot.manifest,
        settings=settings.model_dump(),
    )
    valid_priors = pair_stats["pair_importance_prior"][pair_stats["pair_valid_mask"].view(np.bool_)]
    metrics = {
        "vocab_size": len(vocabulary),
        "bytes_per_token": round(counting.text_bytes / counting.amount, 4),
        "unused_tokens": int((tokens[len(SPECIAL_TOKENS) :] == 0).sum()),
        "pairs": int(pairs.sum()),
        "valid_pairs": len(valid_priors),
        "clipped_pairs": int(np.isin(valid_priors, (0, 1)).sum()),
        "learning": learning.as_metrics(),
        "statistics": counting.as_metrics(),
    }
    if held_out:
        metrics |= {"dropped": drops.as_metrics()["dropped"], **held_out.as_metrics()}
    write_metrics(metrics, "vocab_bundle")


if __name__ == "__main__":
    run_stage(main)
