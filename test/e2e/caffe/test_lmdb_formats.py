"""Databases that LMDB 1.0 wrote, whose pages differ from those of 0.9."""

import os

import lmdb
import numpy as np
import pytest

NET = """layer { name: "in" type: "Data" top: "x" transform_param { crop_size: 2 }
    data_param { source: "db" batch_size: %d } }"""


def pixels_of(index, side):
    return np.random.default_rng(index).integers(0, 256, (side, side), np.uint8)


def write(folder, keys, sides):
    """In two commits, the second of which frees pages. Returns the middle of each image."""
    images = [pixels_of(i % 251, sides[i % len(sides)]) for i in range(min(len(keys), 502))]
    images = [images[i % len(images)] for i in range(len(keys))]
    with lmdb.open(str(folder / "db"), 1 << 28, lib_version=1, sync=False) as database:
        with database.begin(write=True) as change:
            change.put(b"gone", bytes(9000))
        with database.begin(write=True) as change:
            change.delete(b"gone")
            for key, image in zip(keys, images):
                size = [image.size & 0x7F | 0x80, image.size >> 7]
                header = [8, 1, 16, len(image), 24, len(image), 34, *size]
                change.put(key.encode(), bytes(header) + image.tobytes())
    assert (folder / "db/data.mdb").read_bytes()[24:29] == b"\xde\xc0\xef\xbe\x03"
    return np.array(
        [image[len(image) // 2 - 1 :, len(image) // 2 - 1 :][:2, :2] for image in images]
    )


def features(monsoon, batch_size, *flags, status=0):
    monsoon.write("net", NET % batch_size)
    flags = ["--model=net", "--blobs=x", "--output=out", "--device=cpu", *flags]
    return monsoon.run("features", *flags, status=status).stderr


# Two workers seek, and among so many records they do that by number or from a noted key.
@pytest.mark.parametrize(
    ("pattern", "count", "sides"),
    [("{:03}", 300, [2, 100]), ("{:08}", 70_000, [2]), ("key {:05}", 70_000, [2])],
)
def test_every_record_is_read_in_order(monsoon, pattern, count, sides):
    keys = [pattern.format(i) + "_" * (i % 3) for i in range(count)]
    expected = write(monsoon.folder, keys, sides)
    features(monsoon, count // 10, "--workers=2")
    assert np.array_equal(np.load(monsoon.folder / "out/x.npy")[:, 0], expected)
    assert (monsoon.folder / "out/keys.txt").read_text().splitlines() == keys


def test_damage_is_an_error(monsoon):
    write(monsoon.folder, [f"{i:03}" for i in range(300)], [2, 100])
    file = monsoon.folder / "db/data.mdb"
    sound, page_bytes = file.read_bytes(), os.sysconf("SC_PAGE_SIZE")
    leaves = [at for at in range(0, len(sound), page_bytes) if sound[at + 18 : at + 20] == b"\2\0"]
    for offset, wrong in [(0, 0xFF), (18, 1), (20, 2), (21, 0xFF), (25, 0xFF)]:
        at = leaves[len(leaves) // 2] + offset
        file.write_bytes(sound[:at] + bytes([wrong]) + sound[at + 1 :])
        assert "is damaged" in features(monsoon, 300, status=1)
    file.write_bytes(sound[: len(sound) // page_bytes // 2 * page_bytes])
    assert "is truncated" in features(monsoon, 300, status=1)
