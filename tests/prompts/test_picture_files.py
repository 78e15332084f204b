import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import relume
from tests.prompts.test_picture import read, saved

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 24, 3), np.uint8))
JPEGS = {
    "baseline": saved(IMAGE, "JPEG"),
    "progressive": saved(IMAGE, "JPEG", progressive=True),
    "restarts": saved(IMAGE, "JPEG", restart_marker_blocks=1, subsampling=0),
    "grey": saved(IMAGE.convert("L"), "JPEG", optimize=True),
    "flat": saved(Image.new("RGB", (400, 400), "red"), "JPEG", optimize=True),
    "CMYK": saved(IMAGE.convert("CMYK"), "JPEG"),
    "with a thumbnail": saved(IMAGE, "JPEG", comment=saved(IMAGE.resize((8, 8)), "JPEG")),
}
PNG = saved(IMAGE)
FILES = JPEGS | {kind: saved(IMAGE, kind) for kind in ("PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM")}


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def png(header, rows):
    chunks = chunk(b"IHDR", struct.pack(">IIBBBBB", *header)) + chunk(b"IDAT", zlib.compress(rows))
    return PNG[:8] + chunks + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_needs_no_end_marker(kind):
    data = JPEGS[kind]
    for flawed in (data[:-2], data[:-1], data[:-2] + bytes(500), data[:-2] + b"\r\n--boundary--"):
        assert np.array_equal(read(flawed), by_pillow(data))


@pytest.mark.parametrize("kind", FILES)
def test_junk_after_a_picture_is_passed_over(kind):
    assert np.array_equal(read(FILES[kind] + b"junk\xff\xda\0\x08" + JPEGS["grey"]), by_pillow(FILES[kind]))


def test_of_an_mpo_the_first_picture_is_read():
    data = saved(IMAGE, "MPO", save_all=True, append_images=[IMAGE.rotate(90)])
    assert np.array_equal(read(data), by_pillow(JPEGS["baseline"]))
    assert np.array_equal(read(data[:-300]), by_pillow(JPEGS["baseline"]))


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"tEXt", b"Title\0x", checksum=0),
        chunk(b"tRNS", bytes(6), checksum=0),
        chunk(b"pHYs", b"short"),
        chunk(b"iCCP", b"x\0\x07junk"),
        chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**21))),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
def test_a_pngs_damaged_metadata_is_passed_over(extra):
    for place in (33, len(PNG) - 12):  # after the header, and after the rows
        assert np.array_equal(read(PNG[:place] + extra + PNG[place:]), IMAGE)


@pytest.mark.parametrize("lost", [1, 12, 14, 20])
def test_a_png_needs_nothing_after_its_rows(lost):
    assert np.array_equal(read(PNG[:-lost]), IMAGE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_cut_never_gives_other_pixels(kind):
    data, refused = FILES[kind], 0
    restarts = [at + 2 * after for at in range(len(data)) if data[at : at + 2] == b"\xff\xd3" for after in (0, 1)]
    for length in (*range(10, len(data) - 8, len(data) // 40), *restarts):
        try:
            assert np.array_equal(read(data[:length]), by_pillow(data))
        except relume.InputError:
            refused += 1
    assert refused >= 38


@pytest.mark.parametrize("lenient", [False, True], ids=["as Pillow comes", "with its switch on"])
def test_missing_rows_are_found_behind_a_proper_end(monkeypatch, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    restarts = JPEGS["restarts"]
    for data in (
        JPEGS["baseline"][:-200] + b"\xff\xd9",
        JPEGS["baseline"][:-200] + bytes(5000),
        restarts[: restarts.rindex(b"\xff\xd3")] + b"\xff\xd9",
        png((2, 3, 8, 0, 0, 0, 0), b"\0ab" * 2),
        png((2, 2, 8, 0, 0, 0, 1), b"\0a\0b"),
    ):
        with pytest.raises(relume.InputError, match="ends before its last row"):
            read(data)


def test_interlaced_and_deep_pngs():
    assert read(png((2, 2, 8, 0, 0, 0, 1), b"\0a\0b\0cd"))[..., 0].tobytes() == b"abcd"
    assert read(png((1, 1, 16, 2, 0, 0, 0), b"\0a.b.c.")).tobytes() == b"abc"
    assert read(png((1, 1, 16, 4, 0, 0, 0), b"\0a.\xff\xff")).tobytes() == b"aaa"
