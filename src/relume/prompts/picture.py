"""From whatever a caller gives as a picture to its RGB pixels."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from threading import RLock
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from relume.prompts.picture_files import SIGNATURE_BYTES, Jpeg, Png, mender_for
from relume.types.errors import InputError
from relume.types.settings import brief
from relume.types.tensor import as_array

MAX_PIXELS = 128_000_000  # in one picture
MAX_TOTAL_PIXELS = 4 * MAX_PIXELS  # in those of one request
# Pillow knows more, but some of those run other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow reads an opened image's file on first use, and two requests that share the image would both read at once.
_callers_images_lock = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_callers_images_lock.acquire,
        after_in_parent=_callers_images_lock.release,
        after_in_child=_callers_images_lock.release,
    )


class Picture:
    """Decoded pixels that never change, and their hash."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        content = sha256(repr(image.size).encode())
        content.update(image.tobytes())
        self.digest = content.digest()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class PictureFile:
    """A file's bytes, which are mended once for all who look at them."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @cached_property
    def _stored(self) -> Jpeg | Png | None:
        mender = mender_for(self._data[:SIGNATURE_BYTES])
        return mender(self._data) if mender else None

    def open(self) -> Image.Image:
        """Reads only the header."""
        try:
            return Image.open(io.BytesIO(self._stored.mended if self._stored else self._data), formats=FORMATS)
        except UnidentifiedImageError:
            if self._stored:
                raise ValueError("its header is cut off or damaged") from None
            raise

    def is_whole(self) -> bool:
        return not self._stored or self._stored.is_whole()

    def declared_size(self) -> tuple[int, int, int]:
        """The width and height in its header, and how many more copies decoding makes. Zeros if it will be refused."""
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = self.open()
        except Exception:  # Pillow has no common error, and decoding will name the cause
            return 0, 0, 0
        if image.width * image.height > MAX_PIXELS:
            return 0, 0, 0
        return image.width, image.height, 2 if image.mode == "RGB" and not image.has_transparency_data else 4


class PictureReader:
    """Decodes the pictures of one request."""

    def __init__(self) -> None:
        self._pixels = 0

    def read(self, *sources: Any) -> list[Picture]:
        """Each source is an array, a PIL image, a path or a file's bytes. An array [N, H, W, 3] is N pictures."""
        pictures: list[Picture] = []
        for source in sources:
            pictures += [source] if isinstance(source, Picture) else map(self._admit, _images(source))
        return pictures

    def _admit(self, image: Image.Image) -> Picture:
        self._pixels += image.width * image.height
        if self._pixels > MAX_TOTAL_PIXELS:
            raise InputError(f"the pictures have over {MAX_TOTAL_PIXELS:,} pixels in all; send fewer or smaller ones")
        return Picture(image)


def _images(source: Any) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        with _callers_images_lock:
            image = _decode(source, "the picture")
        yield image
    elif isinstance(source, PictureFile):
        yield _decode(source, "the picture's data")
    elif isinstance(source, bytes | bytearray | memoryview):
        yield _decode(io.BytesIO(source), "the picture's data")
    elif isinstance(source, str | os.PathLike):
        yield _read_file(os.fsdecode(source))
    else:
        array = as_array(source)
        if array.dtype != np.uint8 or array.ndim not in (3, 4) or array.shape[-1] != 3:
            found = brief(source) if array.dtype == object else f"{array.dtype} {list(array.shape)}"
            raise InputError(
                f"a picture must be a uint8 RGB array [height, width, 3], a PIL image, a path or bytes, not {found}"
            )
        _check_size(array.shape[-2], array.shape[-3], "the picture")
        yield from map(Image.fromarray, array if array.ndim == 4 else [array])


def _read_file(name: str) -> Image.Image:
    if name.startswith(("http://", "https://", "data:")):
        raise InputError(f"{brief(name)} is an address, and Relume fetches none; give the picture's path or bytes")
    try:
        file = Path(os.path.expanduser(name)).open("rb")  # noqa: PTH111, SIM115 - Path.expanduser can raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read the picture {name!r:.200}: {cause}; check its path") from None
    with file:
        return _decode(file, repr(name))


def _decode(source: Any, name: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else _open(source, name)
            _check_size(*image.size, name)
            return _to_rgb(_upright_copy(image))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a picture that Relume reads; use one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders have no common error
        raise InputError(f"{name} cannot be decoded ({error!s:.100}); save or download it again") from None


def _open(source: "BinaryIO | PictureFile", name: str) -> Image.Image:
    if not isinstance(source, PictureFile):
        start = source.read(SIGNATURE_BYTES)
        if not mender_for(start) and source.seekable():  # it may be large, and no picture at all
            return Image.open(source, formats=FORMATS)
        source = PictureFile(start + source.read())
    image = source.open()
    _check_size(*image.size, name)
    if not source.is_whole():
        raise ValueError("it ends before its last row")
    return image


def _check_size(width: int, height: int, name: str) -> None:
    if not width * height:
        raise InputError(f"{name} has no pixels; give one of at least 1 x 1")
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels; scale it down")


def _upright_copy(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and so fails on a photograph with a malformed one."""
    image.load()  # which turns a TIFF, and drops its tag
    orientation = 1
    with suppress(SyntaxError, ValueError, struct.error):  # viewers, too, show a picture whose EXIF they cannot read
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image.copy()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no set range")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        values = np.asarray(image)
        grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
