"""datatrove's four MinHash steps with their default settings, from parquet to parquet.

Arguments: a folder of parquet files with `text` and `line`, a folder to work in, the number of workers,
and `spacy` or `split`. With `gopher` as a fifth, both of its Gopher filters come first.
"""

import sys
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.writers import ParquetWriter
from datatrove.utils.word_tokenizers import WordTokenizer


class SplitTokenizer(WordTokenizer):  # type: ignore[misc]
    """The fastest that a user could give it. Its English default is a blank spaCy model: no download."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


def main(source: str, work: str, workers: int, tokenizer: str, *, gopher: bool) -> None:
    def step(name: str, tasks: int, *pipeline: Any) -> None:
        # fork, since its default would import everything again in each worker of each step.
        options = {
            "workers": min(workers, tasks),
            "logging_dir": f"{work}/logs/{name}",
            "start_method": "fork",
        }
        LocalPipelineExecutor(list(pipeline), tasks=tasks, **options).run()

    def reader(folder: str) -> Any:
        return ParquetReader(folder, glob_pattern="*.parquet", id_key="line" if folder == source else "id")

    signatures, pairs, removals = (f"{work}/{name}" for name in ("signatures", "pairs", "removals"))
    language = SplitTokenizer() if tokenizer == "split" else "en"
    cleaning, clean = [reader(source)], f"{work}/clean" if gopher else source
    if gopher:
        cleaning += [GopherQualityFilter(language=language), GopherRepetitionFilter(language=language)]
        cleaning.append(ParquetWriter(clean))
    step("signatures", workers, *cleaning, minhash.MinhashDedupSignature(signatures, language=language))
    step("buckets", minhash.MinhashConfig().num_buckets, minhash.MinhashDedupBuckets(signatures, pairs))
    step("clusters", 1, minhash.MinhashDedupCluster(pairs, removals))
    writer = ParquetWriter(f"{work}/kept", compression="zstd")
    step("filter", workers, reader(clean), minhash.MinhashDedupFilter(removals), writer)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4], gopher=sys.argv[5:] == ["gopher"])
