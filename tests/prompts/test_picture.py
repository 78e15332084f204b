import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import relume
from relume.prompts import picture as module
from relume.prompts.picture import PictureReader
from tests.support.tiny_vlms import picture

PIXELS = picture(9, 6)


def read(source):
    (one,) = PictureReader().read(source)
    return np.asarray(one.image)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_every_form_gives_the_same_pixels_and_hash(tmp_path):
    image, path = Image.fromarray(PIXELS), tmp_path / "café 1.jpg"  # the content counts, not the suffix
    path.write_bytes(saved(image))
    forms = [PIXELS, PIXELS[None], relume.Tensor(PIXELS), np.asfortranarray(PIXELS), image, path, str(path)]
    forms += [saved(image, kind) for kind in ("PNG", "BMP", "TIFF", "PPM")] + [saved(image, "WEBP", lossless=True)]
    pictures = PictureReader().read(*forms)
    assert len(pictures) == len(forms)
    assert all(np.array_equal(each.image, PIXELS) for each in pictures)
    assert len({each.digest for each in pictures}) == 1


def test_the_hash_tells_shapes_and_single_values_apart():
    changed = PIXELS.copy()
    changed[5, 8, 2] ^= 1
    assert len({each.digest for each in PictureReader().read(PIXELS, changed, PIXELS.reshape(9, 6, 3))}) == 3


def test_later_changes_to_the_source_do_not_reach_the_picture():
    array, image = PIXELS.copy(), Image.fromarray(PIXELS)
    pictures = PictureReader().read(array, image)
    array[:] = 0
    image.paste(0, (0, 0, 9, 6))
    assert all(np.array_equal(each.image, PIXELS) for each in pictures)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    data = saved(Image.fromarray(PIXELS), kind, exif=exif, lossless=True)
    assert np.array_equal(read(data), np.rot90(PIXELS, -1))
    assert np.array_equal(read(Image.open(io.BytesIO(data))), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_in_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(PIXELS), exif=exif)
    assert np.array_equal(read(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_does_not_cost_the_picture(kind):
    image = Image.fromarray(PIXELS)
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert np.array_equal(read(saved(image, kind, exif=exif)), np.rot90(read(saved(image, kind)), -1))
    for unreadable in (b"junk" * 3, b"II*\0"):
        assert np.array_equal(read(saved(image, kind, exif=b"Exif\0\0" + unreadable)), read(saved(image, kind)))


def palette(**options):
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return saved(image, **options)


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (saved(Image.new("RGBA", (1, 1), (10, 20, 30, 0))), [255, 255, 255]),
        (saved(Image.new("RGBA", (1, 1), (0, 0, 255, 51))), [204, 204, 255]),
        (saved(Image.new("LA", (1, 1), (0, 51))), [204, 204, 204]),
        (saved(Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3)), [255, 255, 255]),
        (palette(), [10, 20, 30]),
        (palette(transparency=1), [255, 255, 255]),
        (palette(kind="GIF"), [10, 20, 30]),
        (saved(Image.new("L", (1, 1), 77)), [77, 77, 77]),
        (saved(Image.new("1", (1, 1), 1)), [255, 255, 255]),
        (saved(Image.new("I;16", (1, 1), 0x4080)), [64, 64, 64]),
        (saved(Image.new("I;16", (1, 1), 0x4080), transparency=0x4080), [255, 255, 255]),
        (saved(Image.new("I;16B", (1, 1), 0x4080), "TIFF"), [64, 64, 64]),
        (b"P5 1 1 65535 \x40\x80", [64, 64, 64]),
        (saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
        (saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG", quality=100), [0, 255, 255]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_colour_modes(source, colour):
    assert read(source).tolist() == [[colour]]


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"<html>404</html>", "not a picture"),
        (b"", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (saved(Image.fromarray(picture()))[:400], "cannot be decoded"),
        (png_header(12_000, 12_000), "12000 x 12000, over the limit"),
        (png_header(90_000, 90_000), "over the limit"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "over the limit"),
        (np.zeros((0, 4, 3), np.uint8), "no pixels"),
        (PIXELS / 255, "not float64"),
        (PIXELS.transpose(2, 0, 1), r"not uint8 \[3, 6, 9\]"),
        (PIXELS[..., 0], "uint8 RGB"),
        (Image.new("F", (2, 2)), "floats"),
        (None, "not None"),
        ("no such.png", "No such file"),
        ("a\0b", "check its path"),
        ("https://example.invalid/cat.png", "fetches none"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_what_is_no_picture_is_refused(source, message):
    with pytest.raises(relume.InputError, match=message):
        read(source)


def test_one_request_has_a_limit_on_all_its_pixels(monkeypatch):
    monkeypatch.setattr(module, "MAX_TOTAL_PIXELS", 2 * 9 * 6)
    assert len(PictureReader().read(np.stack([PIXELS, PIXELS]))) == 2
    with pytest.raises(relume.InputError, match="in all"):
        PictureReader().read(PIXELS, PIXELS, PIXELS)


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.integers(0, 10**4), st.binary(min_size=1, max_size=1))
def test_a_damaged_file_gives_pixels_or_our_error(kind, place, byte):
    data = bytearray(saved(Image.fromarray(PIXELS), kind))
    data[place % len(data)] = byte[0]
    try:
        assert read(data).shape[2] == 3
    except relume.InputError as error:
        assert "\n" not in str(error)
