"""The usual way to mask chats: `apply_chat_template` in a loop. Prints their checksum and the loop's time."""

import json
import sys
import time
import zlib
from array import array
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer


def main(chats: str, tokenizer_folder: str, max_tokens: str, count: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    limit, checksum, start = int(max_tokens), 0, time.perf_counter()
    with Path(chats).open("rb") as lines:
        for line in islice(lines, int(count)):
            example = tokenizer.apply_chat_template(
                json.loads(line)["messages"], return_assistant_tokens_mask=True
            )
            ids, mask = example["input_ids"][:limit], example["assistant_masks"][:limit]
            if any(mask):
                checksum += zlib.crc32(array("H", ids).tobytes() + bytes(mask))
    print(checksum, time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
