"""Set aside the documents of the test split and the validation parts, and record them in set_aside.json."""

from pathlib import Path

from corpusmill.stage import load_params, present, run_stage, write_metrics
from corpusmill.steps import has_own_test_split, write_set_aside


def main() -> None:
    params, own_rows = load_params(), []
    if has_own_test_split(params):
        from corpusmill.steps import (  # most projects can do without these imports
            load_tokenizer,
            read_windows,
        )

        windows, corpus = present(params.windows, "windows"), present(params.corpus, "corpus")
        tokenizer = load_tokenizer(windows.tokenizer, fast=False)
        rows = read_windows(Path(corpus.test_split), tokenizer, seq_len=windows.seq_len)
        own_rows = [tokenizer.decode(row[1:] if row[0] == tokenizer.bos_id else row) for row in rows]
    write_metrics({"sources": write_set_aside(params, own_rows)}, "set_aside")


if __name__ == "__main__":
    run_stage(main)
