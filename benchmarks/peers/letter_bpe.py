"""Learn letter merges with `BpeTrainer`, from a file of words that are already folded.

Prints the merges, and the seconds that training alone took.
"""

import json
import sys
import time
from string import ascii_lowercase

from tokenizers import Tokenizer, models, pre_tokenizers, trainers


def main(words: str, merges: str) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=len(ascii_lowercase) + int(merges),
        min_frequency=2,
        initial_alphabet=list(ascii_lowercase),
        show_progress=False,
    )
    start = time.perf_counter()
    tokenizer.train([words], trainer)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "merges": json.loads(tokenizer.to_str())["model"]["merges"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
