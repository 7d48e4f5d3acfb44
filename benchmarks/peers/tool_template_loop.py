"""`apply_chat_template` in a loop, on a file's first chats. Prints its seconds, and their checksums."""

import json
import sys
import time
import zlib
from array import array
from itertools import islice
from pathlib import Path

from transformers import PreTrainedTokenizerFast


def main(chats: str, tokenizer_folder: str, count: str) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder)
    start, checksums = time.perf_counter(), []
    with Path(chats).open("rb") as lines:
        for row in map(json.loads, islice(lines, int(count))):
            ids = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], return_dict=False)
            checksums.append(zlib.crc32(array("i", ids).tobytes()))
    print(json.dumps({"seconds": time.perf_counter() - start, "checksums": checksums}))


if __name__ == "__main__":
    main(*sys.argv[1:])
