"""How vocabularies write bytes."""

import re

# GPT-2's alphabet writes a printable byte as itself and the others as U+0100 onwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - _PRINTABLE))
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's way


def byte_level_spelling(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def spelt_bytes(token: str, byte_level: bool) -> bytes:
    """What an ordinary token of the vocabulary stands for."""
    if byte_level:
        in_alphabet = all(character in _BYTE_OF for character in token)
        return bytes(_BYTE_OF[character] for character in token) if in_alphabet else token.encode()
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
