"""Lists of images, and the images themselves, as people's programs save them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 19, 4), np.uint8)
COLOR = Image.fromarray(PIXELS[..., :3])
GRAY = PIXELS[..., 0]


def save(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def read(monsoon, lines, count=1, status=0):
    """The images as rows of RGB, and their labels; or the error."""
    (monsoon.folder / "list").write_bytes(lines.encode())
    source = f'image_data_param {{ source: "list" batch_size: {count} }}'
    monsoon.write("net", f'layer {{ name: "in" type: "ImageData" top: "x" top: "t" {source} }}')
    flags = ["--model=net", "--blobs=x,t", "--output=out", "--device=cpu"]
    said = monsoon.run("features", *flags, status=status).stderr
    if status:
        return said
    images, labels = (np.load(monsoon.folder / f"out/{name}.npy") for name in "xt")
    return images[:, ::-1].transpose(0, 2, 3, 1), labels.ravel().tolist()


def decode(monsoon, contents, status=0):
    (monsoon.folder / "image").write_bytes(contents)
    result = read(monsoon, "image 1", status=status)
    return result if status else result[0][0]


def with_long_header(bmp):
    offset = struct.unpack_from("<I", bmp, 10)[0]
    return bmp[:10] + struct.pack("<II", offset + 84, 124) + bmp[18:54] + bytes(84) + bmp[54:]


def test_each_format_gives_its_pixels_and_a_cut_file_gives_none(monsoon):
    palette, deep = COLOR.convert("P"), GRAY.astype(">u2") * 256 + 7
    weighted = (PIXELS[..., :3].astype(int) * PIXELS[..., 3:] + 127) // 255
    for contents, expected in [
        (save(COLOR, "BMP"), COLOR),
        (save(Image.fromarray(PIXELS), "BMP"), COLOR),
        (with_long_header(save(COLOR, "BMP")), COLOR),
        (with_long_header(save(palette, "BMP")), palette.convert("RGB")),
        (save(COLOR, "PPM"), COLOR),
        (b"P5 # 1 2\n19 21\n20\n" + (GRAY % 21).tobytes(), GRAY % 21),
        (b"P5 19 21 65535\n" + deep.astype(">u2").tobytes(), GRAY),
        (save(COLOR, "TIFF"), COLOR),
        (save(COLOR, "TIFF", compression="tiff_lzw"), COLOR),
        (save(COLOR, "TIFF", tiffinfo={0x112: 6}), np.rot90(COLOR, -1)),
        (save(Image.fromarray(PIXELS), "TIFF"), weighted),
        (save(COLOR, "WEBP", lossless=True), COLOR),
        (save(COLOR, "JPEG2000"), COLOR),
    ]:
        assert (decode(monsoon, contents) == np.atleast_3d(expected)).all(), contents[:20]
        assert "image is damaged" in decode(monsoon, contents[:-200], status=1)
    assert "pixels, not 20000x20000" in decode(monsoon, b"P5 20000 20000 255\n", status=1)


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(monsoon, is_progressive):
    whole = save(COLOR, "JPEG", progressive=is_progressive)
    assert np.array_equal(decode(monsoon, whole[:-2]), decode(monsoon, whole))
    for end in (-20, whole.rindex(b"\xff\xda"), whole.rindex(b"\xff\xc4")):
        assert "image is damaged" in decode(monsoon, whole[:end], status=1)


@pytest.fixture
def images(monsoon):
    for name in ("a.png", "#1.png", 'b, "c" 2.png'):
        (monsoon.folder / name).write_bytes(save(COLOR, "PNG"))


@pytest.mark.usefixtures("images")
def test_lists_as_they_are_typed_or_saved(monsoon):
    for lines, labels in [
        ('a.png\n# a comment\nb, "c" 2.png\n#1.png\n', [0, 0, 0]),
        ("#1.png 4\n#gone.png 5\n# epoch 6\na.png 3\n", [4, 3]),
        ('\ufeffpath,label\r\na.png,1\r\n"b, ""c"" 2.png",2\r\n,\r\n', [1, 2]),
        ('sep=;\r\n"File name";"Class";\r\n"a.png";"7";\r\n', [7]),
        ("a.png\t1.0\t\t\r\n", [1]),
        ("filename\r\na.png\r\n", [0]),
    ]:
        assert read(monsoon, lines)[1] == labels
    monsoon.write("list", "#1.png 4\n#gone.png 5\n")
    monsoon.run("convert", "images", ".", "list", "db")


@pytest.mark.usefixtures("images")
def test_a_list_whose_labels_are_wrong_says_so(monsoon):
    for lines, cause in [
        ("a.png 1 0 1\n", "list:1: a line takes one label"),
        ("a.png,cat\n", "list:1: a line takes one label"),
        ("a.png 0.5\n", "list:1: expected a path and then a whole number"),
        ("a.png 1\na.png\n", "list:2: expected a path and then a whole number"),
        ("a.png\na.png 1\n", 'list:1: "a.png" has no label'),
        ("title\ngone 1\na.png 1\n", "list:2: "),
        ("gone.png 1\n", "No such file"),
    ]:
        assert cause in read(monsoon, lines, status=1)
