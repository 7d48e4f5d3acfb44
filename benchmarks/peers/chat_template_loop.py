"""The usual way to mask chats: `apply_chat_template` in a loop. Prints a checksum of the examples."""

import json
import sys
import zlib
from array import array
from pathlib import Path

from transformers import AutoTokenizer


def main(chats: str, tokenizer_folder: str, max_tokens: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    limit, checksum = int(max_tokens), 0
    with Path(chats).open("rb") as lines:
        for line in lines:
            example = tokenizer.apply_chat_template(
                json.loads(line)["messages"], return_assistant_tokens_mask=True
            )
            ids, mask = example["input_ids"][:limit], example["assistant_masks"][:limit]
            if any(mask):
                checksum += zlib.crc32(array("H", ids).tobytes() + bytes(mask))
    print(checksum)


if __name__ == "__main__":
    main(*sys.argv[1:])
