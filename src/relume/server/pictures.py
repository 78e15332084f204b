"""The memory that a request's pictures take, while they are decoded and while they wait."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from relume.engine.pictures import Pictures
from relume.server.preparation import Preparation

if TYPE_CHECKING:
    from PIL.Image import Image

_PIXEL_BYTES = 4  # as Pillow keeps RGB
_SCALED_LATE_PIXELS = 2**22  # pictures up to this size wait as they are, since a cache may spare their scaling


def expect_pictures(files: Sequence[bytes], preparation: Preparation) -> int:
    """Before they are decoded. Returns their pixels."""
    sizes = [_declared_size(file) for file in files]
    pixels = [width * height for width, height, _ in sizes]
    copies = max(width * height * copies for width, height, copies in sizes)  # they are decoded one by one
    preparation.expect("pictures", _PIXEL_BYTES * (sum(pixels) + copies), 3e-8 * sum(pixels))
    return sum(pixels)


def keep_small(pictures: Pictures, pixels: int, preparation: Preparation) -> None:
    """Large pictures are scaled now, so that only their tiles wait and no step of the engine is spent on them."""
    if pixels > _SCALED_LATE_PIXELS:
        pixels = 0
        for tile in pictures.tiles:
            assert tile.pixels
            preparation.go_on()
            image = tile.pixels()
            tile.pixels = _Scaled(image)
            pixels += image.width * image.height
    preparation.expect("pictures", _PIXEL_BYTES * pixels)


class _Scaled:
    def __init__(self, image: "Image") -> None:
        self._image = image

    def __call__(self) -> "Image":
        return self._image


def _declared_size(file: bytes) -> tuple[int, int, int]:
    """The width and height in its header, and how many more copies decoding makes. Zeros if it will be refused."""
    from PIL import Image

    from relume.prompts.picture import FORMATS, MAX_PIXELS
    from relume.prompts.picture_files import SIGNATURE_BYTES, mender_for

    try:
        if mender := mender_for(file[:SIGNATURE_BYTES]):
            file = mender(file).mended
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(file), formats=FORMATS)
    except Exception:  # Pillow has no common error, and decoding will name the cause
        return 0, 0, 0
    if image.width * image.height > MAX_PIXELS:
        return 0, 0, 0
    return image.width, image.height, 2 if image.mode == "RGB" and not image.has_transparency_data else 4
