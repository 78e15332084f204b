"""Mend the flaws in JPEG and PNG files that viewers pass over, and find the missing rows that Pillow passes over.

Pillow's own switch for damaged files is global, and fills what is missing with grey or black.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from hashlib import sha256, shake_128

from PIL import Image

SIGNATURE_BYTES = 8

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_SCAN, _FIRST_RESTART = 0xDA, 0xD0
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2  # with Huffman codes
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # other than a restart, which belongs to a scan
_NOISE = shake_128().digest(256).replace(b"\xff", b"")
_MOST_SEGMENTS = 1 << 16

_PNG_START = b"\x89PNG\r\n\x1a\n"
_NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"IDAT")
_OPTIONAL_CHUNKS = (b"tRNS", b"eXIf")
_MOST_OPTIONAL = 16  # a valid file has at most one of each, and of each text
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_MOST_TEXT = 1 << 20  # bytes; Pillow refuses a file with a text that unpacks to more
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
# Of each pass over an interlaced picture: its first column and row, and the distances between them.
_PASSES = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_PIECE = 1 << 12  # packed bytes, which unpack to 4 MiB at most


def mender_for(signature: bytes) -> "type[Jpeg | Png] | None":
    """Each has the `mended` bytes, and `is_whole()`, which takes about as long as decoding them."""
    return Jpeg if signature.startswith(_JPEG_START) else Png if signature == _PNG_START else None


class Jpeg:
    """The first picture of the file, up to the end of its last scan, and then an end marker."""

    def __init__(self, data: bytes) -> None:
        self._coding = self._scan_start = scan_end = at = 0
        self._unfinished: set[int] = set()  # the colour components that still lack their last scan
        self._has_end = False
        for _ in range(_MOST_SEGMENTS):
            if not (marker := _MARKER.search(data, at or 2)) or marker[0] == _JPEG_END:
                self._has_end = bool(marker)
                break
            kind, start = marker[0][1], marker.end() + 2
            at = max(start, marker.end() + int.from_bytes(data[marker.end() : start]))
            if kind in _FRAMES:
                if self._coding:  # of another picture
                    break
                self._coding, self._unfinished = kind, set(data[start + 6 : at : 3])
            elif kind == _SCAN:
                if at > len(data):
                    break
                if self._coding != _PROGRESSIVE or (data[at - 2] == 63 and not data[at - 1] & 15):  # the last bits
                    self._unfinished -= set(data[start + 1 : at - 3 : 2])
                following = _MARKER.search(data, at)
                self._scan_start, scan_end = at, following.start() if following else len(data)
                at = scan_end
        self._body = data[: scan_end or len(data)].rstrip(b"\xff")
        if not self._has_end and self._body.endswith(bytes(64)):  # room that a download never filled
            self._body = self._body.rstrip(b"\0") + b"\0"  # which may belong to an 0xFF before it
        self.mended = self._body + _JPEG_END

    def is_whole(self) -> bool:
        """A decoder that has all its rows skips whatever follows them. One that lacks some takes noise for them."""
        if self._coding not in (*_SEQUENTIAL, _PROGRESSIVE):  # arithmetic codes may leave out their last zeros
            return self._has_end
        if self._unfinished and not self._has_end:
            return False
        last = max(range(8), key=lambda number: self._body.rfind(_restart(number), self._scan_start))
        following = last + 1 if self._body.find(_restart(last), self._scan_start) >= 0 else 0
        noisy = self._body + _NOISE + _restart(following % 8) + _NOISE + _JPEG_END
        return self._digest(noisy) == self._digest(self.mended)

    def _digest(self, data: bytes) -> bytes:
        with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
            if self._has_end and self._coding in _SEQUENTIAL:
                image.draft(None, (1, 1))  # the usual file: a pixel for each block shows whether any is missing
            return sha256(image.tobytes()).digest()


def _restart(number: int) -> bytes:
    return bytes([0xFF, _FIRST_RESTART + number])


class Png:
    """Only the chunks that bear on the pixels. An optional one with a wrong checksum is dropped, as libpng does."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        mended, optional = bytearray(_PNG_START), 0
        for kind, content, whole in self._chunks():
            if kind in _NEEDED_CHUNKS:  # the file may end within the checksum of its last rows
                mended += whole if len(whole) == len(content) + 12 else _chunk(kind, content)
            elif optional < _MOST_OPTIONAL and (kind in _OPTIONAL_CHUNKS or content.startswith(_ORIENTING_TEXTS)):
                optional += 1
                if whole[-4:] == _checksum(kind, content) and _is_readable(kind, content):
                    mended += whole
        self.mended = bytes(mended + _chunk(b"IEND", b""))

    def _chunks(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        """The kind, the content and all the bytes of each."""
        at = len(_PNG_START)
        while (kind := self._data[at + 4 : at + 8]).isalpha() and kind != b"IEND":
            end = at + 8 + int.from_bytes(self._data[at : at + 4])
            yield kind, self._data[at + 8 : end], self._data[at : end + 4]
            at = end + 4

    def is_whole(self) -> bool:
        missing, unpacker = 0, zlib.decompressobj()
        for kind, content, _ in self._chunks():
            if kind == b"IHDR":
                missing = _unpacked_size(content)
            elif kind == b"IDAT":
                for at in range(0, len(content), _PIECE):
                    missing -= len(unpacker.decompress(content[at : at + _PIECE], missing))
                    if missing <= 0 or unpacker.eof:
                        return missing <= 0
        return False


def _is_readable(kind: bytes, content: bytes) -> bool:
    if kind not in _TEXT_CHUNKS:
        return kind in _OPTIONAL_CHUNKS
    setting = content.partition(b"\0")[2]
    if kind == b"tEXt" or (kind == b"iTXt" and setting.startswith(b"\0")):  # not packed
        return len(content) < _MOST_TEXT
    packed = setting[1:] if kind == b"zTXt" else setting[2:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(packed, _MOST_TEXT)) < _MOST_TEXT
    except zlib.error:
        return False


def _checksum(kind: bytes, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(kind)).to_bytes(4)


def _chunk(kind: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + kind + content + _checksum(kind, content)


def _unpacked_size(header: bytes) -> int:
    width, height, depth, colour, _, _, interlaced = struct.unpack_from(">IIBBBBB", header)
    size = 0
    for left, top, across, down in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            size += len(range(top, height, down)) * (1 + (columns * depth * _CHANNELS[colour] + 7) // 8)
    return size
