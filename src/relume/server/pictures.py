"""The memory that a request's pictures take, while they are decoded and while they wait."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from relume.engine.pictures import Pictures
from relume.server.preparation import Preparation

if TYPE_CHECKING:
    from PIL.Image import Image

_PIXEL_BYTES = 4  # as Pillow keeps RGB
_SCALED_LATE_PIXELS = 2**22  # pictures up to this size wait as they are, since a cache may spare their scaling


def expect_pictures(parts: Sequence[dict[str, Any]], preparation: Preparation) -> int:
    """Before they are decoded. Returns their pixels. Each image part's bytes are replaced by their mended file."""
    from relume.prompts.picture import PictureFile

    mended = 2 * sum(len(part["image"]) for part in parts)
    preparation.expect("pictures", mended)
    for part in parts:
        part["image"] = PictureFile(part["image"])
    sizes = [part["image"].declared_size() for part in parts]
    pixels = [width * height for width, height, _ in sizes]
    copies = max(width * height * copies for width, height, copies in sizes)  # they are decoded one by one
    preparation.expect("pictures", _PIXEL_BYTES * (sum(pixels) + copies) + mended, 3e-8 * sum(pixels))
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
