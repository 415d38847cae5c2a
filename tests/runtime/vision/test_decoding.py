"""Image files as people have them, beside transformers' processor, and damaged ones."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import seeing
from mtp import MtpError, MtpWarning
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.tokenizer import PromptTooLong
from mtp_runtime.vision.config import Preprocessing
from mtp_runtime.vision.images import as_image, opened
from mtp_runtime.vision.placing import place, spliced
from mtp_runtime.vision.tower import patches
from seeing import PAD, encoded, picture, url_part


@pytest.fixture(scope="module")
def vision(seeing_model):
    return open_checkpoint(seeing_model()).vision


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def claiming(width, height):
    """A PNG whose header claims that size."""
    content = encoded(picture(8, 8))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


PLAIN = picture(150, 70)
FILES = {
    "plain": encoded(PLAIN),
    "tiny": encoded(picture(7, 3)),
    "large": encoded(picture(300, 700), "JPEG"),
    "thin": encoded(picture(1900, 10)),
    **{f"EXIF {n}": encoded(PLAIN, "JPEG", **turned(n)) for n in (2, 3, 6, 7)},
    "EXIF in PNG": encoded(PLAIN, **turned(8)),
    "transparent": encoded(picture(150, 70, bands=4)),
    "transparent grey": encoded(picture(150, 70, bands=2)),
    "transparent palette": encoded(PLAIN.quantize(8), "GIF", transparency=3),
    "grey": encoded(PLAIN.convert("L"), "JPEG"),
    "one bit": encoded(PLAIN.convert("1")),
    "CMYK": encoded(PLAIN.convert("CMYK"), "JPEG"),
    **{kind: encoded(PLAIN, kind) for kind in ("WEBP", "BMP", "TIFF")},
}


@pytest.mark.parametrize("name", FILES)
def test_patches_are_those_of_transformers(seeing_model, vision, name):
    theirs = seeing.oracle_inputs(seeing_model(), [PAD], [ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name])))])
    for source in (FILES[name], url_part(FILES[name])["image_url"]["url"], Image.open(io.BytesIO(FILES[name]))):
        [placed] = place(vision, [PAD], opened(source), 1000).images
        _, rows, columns = placed.grid
        assert theirs["image_grid_thw"].tolist() == [[1, 2 * rows, 2 * columns]]
        by_token = patches(vision, placed.pixels).reshape(rows, 2, columns, 2, -1).swapaxes(1, 2)
        np.testing.assert_allclose(by_token.reshape(4 * rows * columns, -1), theirs["pixel_values"], atol=1e-6)


def test_sixteen_bit_grey_is_scaled_and_an_animation_is_remarked_on():
    grey = PLAIN.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert as_image(encoded(deep)).decoded().tobytes() == grey.convert("RGB").tobytes()
    with pytest.warns(MtpWarning, match="only the first"):
        first = as_image(encoded(PLAIN, save_all=True, append_images=[picture(150, 70, 1)])).decoded()
    assert first.tobytes() == PLAIN.tobytes()


@given(st.integers(1, 8000), st.integers(1, 8000), st.integers(1, 3000))
@settings(max_examples=400)
def test_sizes_are_those_of_transformers_and_keep_to_a_limit(vision, height, width, limit):
    if max(height, width) <= 200 * min(height, width):
        real = replace(vision, preprocessing=Preprocessing())
        assert tuple(32 * n for n in real.cells(height, width)) == smart_resize(height, width, 32, 2**16, 2**24)
        rows, columns = real.within(limit).cells(height, width)
        assert 1 <= rows * columns <= limit and real.within(limit).cells(width, height) == (columns, rows)
        theirs = smart_resize(height, width, 32, min(2**16, 1024 * limit), 1024 * limit)
        assert (32 * rows, 32 * columns) == theirs or theirs[0] * theirs[1] > 1024 * limit


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "is damaged, or is none of PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of"),
        (FILES["plain"][:-2000], "is damaged"),
        (FILES["large"][:-2000], "truncated"),
        (FILES["plain"][:9000] + b"x" + FILES["plain"][9001:], "is damaged"),
        (claiming(9000, 9000), "9000 x 9000 pixels, over the limit of 67,108,864"),
        (claiming(12000, 12000), "over the limit"),
        (claiming(10**6, 10**6), "far over the limit"),
        (encoded(picture(402, 2)), "200 times"),
        (encoded(PLAIN.convert("F"), "TIFF"), "32-bit"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be a data URL"),
        ("http://127.0.0.1:0/cat.png", "is not fetched"),
        ("no such.png", "No such file"),
        ("a\0b", "cannot read"),
        (".", "directory"),
        (3.5, "is a float"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\0" not in value else "",
)
@pytest.mark.filterwarnings("error")
def test_a_bad_image_is_explained(vision, source, words):
    with pytest.raises(MtpError, match=words):
        place(vision, [PAD], opened(source), 1000)


def test_limits_are_checked_before_any_image_is_decoded(vision):
    hollow = claiming(8000, 8000)
    with pytest.raises(MtpError, match="pixels in all"):
        place(vision, [PAD] * 5, opened([hollow] * 5), 1000)
    with pytest.raises(PromptTooLong, match="its images take 72"):
        place(vision, [PAD, 1, PAD], opened([hollow] * 2), 72)
    with pytest.raises(MtpError, match="257 images"):
        opened(["no such.png"] * 257)
    with pytest.raises(MtpError, match="1 images and 2 of their placeholder"):
        place(vision, [PAD, PAD], opened(hollow), 1000)


def test_splicing_moves_an_image_and_never_cuts_one(vision):
    ids = place(vision, [1, 2, PAD, 3], opened(PLAIN), 1000)
    assert [spliced(ids, *change).images[0].grid.start for change in [(0, 2, [7]), (2, 2, [7]), (12, 13, [])]] == [
        1,
        3,
        2,
    ]
    with pytest.raises(MtpError, match="cut an image"):
        spliced(ids, 1, 3, [])


@pytest.mark.filterwarnings("error")
def test_damage_gives_pixels_or_one_line_and_prints_nothing(fuzz_cases, capfd):
    rng, small = np.random.default_rng(0), picture(24, 16)
    sound = [encoded(small, kind, **turned(6)) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")]
    sound += [encoded(small, "TIFF", compression="tiff_lzw")]
    refused = 0
    for case in range(4 * fuzz_cases):
        content = np.frombuffer(sound[case % len(sound)], np.uint8).copy()
        content[rng.integers(0, len(content), 3)] = rng.integers(0, 256, 3)
        try:
            assert as_image(content[: rng.integers(2 * len(content))].tobytes()).decoded().mode == "RGB"
        except (MtpError, MtpWarning) as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > fuzz_cases and capfd.readouterr() == ("", "")
