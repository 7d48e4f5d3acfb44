"""How a byte-level vocabulary spells bytes."""

from functools import cache


@cache
def byte_characters() -> list[str]:
    """What stands for each byte: itself if it is visible, else a character from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 0x100 + hidden.index(byte)) for byte in range(256)]
