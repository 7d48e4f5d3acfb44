"""FineWeb's pipeline in datatrove, from WARC files to GPT-2 tokens, without its lists of addresses.

Arguments: a folder of WARC files, a folder to work in, the number of workers, and a tokenizer.json.
"""

import sys
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import ParquetReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import ParquetWriter

from benchmarks.peers.datatrove_filters import fineweb_filters


def main(warcs: str, work: str, workers: int, tokenizer: str) -> None:
    def step(name: str, tasks: int, *pipeline: Any) -> None:
        # fork, since its default would import everything again in each worker of each step.
        options = {
            "workers": min(workers, tasks),
            "logging_dir": f"{work}/logs/{name}",
            "start_method": "fork",
        }
        LocalPipelineExecutor(list(pipeline), tasks=tasks, **options).run()

    clean, signatures, pairs, removals = (
        f"{work}/{name}" for name in ("clean", "signed", "pairs", "removals")
    )
    cleaning = [WarcReader(warcs), Trafilatura(), *fineweb_filters().values()]
    step("clean", workers, *cleaning, ParquetWriter(clean), minhash.MinhashDedupSignature(signatures))
    step("buckets", minhash.MinhashConfig().num_buckets, minhash.MinhashDedupBuckets(signatures, pairs))
    step("clusters", 1, minhash.MinhashDedupCluster(pairs, removals))
    tokens = DocumentTokenizer(
        f"{work}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    step("tokens", workers, ParquetReader(clean), minhash.MinhashDedupFilter(removals), tokens)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
