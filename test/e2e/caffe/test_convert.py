"""monsoon convert, judged by what an independent LMDB reader finds in its output."""

import contextlib
import gzip
import os
import pty
import re
import resource
import shutil
import signal
import struct
import subprocess
import termios

import lmdb
import numpy as np
import pytest
from harness import CASES, FASHION, PROGRAM, ROOT, wait_until

IMAGES = CASES / "data" / "images"
PIXELS = np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3) * 8
LABELS = np.array([3, 0, 200, 1, 2], dtype=np.uint8)
CHANNELS, HEIGHT, WIDTH, DATA, LABEL, FLOAT_DATA, ENCODED = range(1, 8)


def fields(message):
    """The varint and length-delimited fields of a protobuf message, by number."""
    stream, found = iter(message), {}

    def varint(byte):
        return byte if byte < 0x80 else byte - 0x80 + (varint(next(stream)) << 7)

    for tag in stream:
        value = varint(next(stream))
        found[tag >> 3] = bytes(next(stream) for _ in range(value)) if tag & 7 else value
    return found


def records(path):
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as view:
        return {key.decode(): fields(value) for key, value in view.cursor()}


def idx(array, kind=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, kind, array.ndim, *array.shape) + array.tobytes()


def write_pair(monsoon, images=None, labels=None):
    (monsoon.folder / "images").write_bytes(idx(PIXELS) if images is None else images)
    (monsoon.folder / "labels").write_bytes(idx(LABELS) if labels is None else labels)


def listing(monsoon):
    return sorted(path.name for path in monsoon.folder.iterdir())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_becomes_datums_in_order(monsoon, pack):
    write_pair(monsoon, pack(idx(PIXELS)), pack(idx(LABELS)))
    monsoon.run("convert", "idx", "images", "labels", "new folder/out/")
    assert records(monsoon.folder / "new folder/out") == {
        f"{i:08}": {CHANNELS: 1, HEIGHT: 2, WIDTH: 3, DATA: PIXELS[i].tobytes(), LABEL: LABELS[i]}
        for i in range(5)
    }


def test_idx_of_wider_types_becomes_floats(monsoon):
    write_pair(monsoon, idx((PIXELS / -4).astype(">f4"), 0x0D), idx(LABELS.astype(">i4"), 0x0C))
    monsoon.run("convert", "idx", "images", "labels", "out")
    record = records(monsoon.folder / "out")["00000002"]
    assert record[FLOAT_DATA] == (PIXELS[2] / -4).astype("<f4").tobytes()
    assert record[LABEL] == 200


def test_fashion_mnist_and_its_mean(monsoon):
    images = FASHION / "t10k-images-idx3-ubyte.gz"
    monsoon.run("convert", "idx", images, FASHION / "t10k-labels-idx1-ubyte.gz", "db")
    printed = monsoon.run("convert", "mean", "db", "mean").stdout
    pixels = np.frombuffer(gzip.decompress(images.read_bytes())[16:], np.uint8).reshape(-1, 784)
    blob = fields((monsoon.folder / "mean").read_bytes())
    assert [blob[number] for number in (1, 2, 3, 4)] == [1, 1, 28, 28]
    assert blob[5] == pixels.mean(axis=0).astype("<f4").tobytes()
    assert printed == f"mean_value: {pixels.mean():.6g}\n"
    assert "is not a mean file" in monsoon.fails("convert", "mean", "db", "db/data.mdb")


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (idx(LABELS), idx(PIXELS), "swap them"),
        (None, idx(LABELS[:4]), "images has 5 images, but labels has 4 labels"),
        (idx(PIXELS)[:-1], None, "images is truncated"),
        (idx(PIXELS) + b"\0", None, "longer than its header"),
        (gzip.compress(idx(PIXELS))[:-3], None, "images is truncated"),
        (gzip.compress(idx(PIXELS))[:-8] + bytes(8), None, "damaged gzip"),
        (b"<!DOCTYPE html>", None, "images is a web page"),
        (None, b"", "labels is an empty file"),
    ],
    ids=range(8),
)
def test_wrong_idx_files_leave_nothing(monsoon, images, labels, cause):
    write_pair(monsoon, images, labels)
    assert cause in monsoon.fails("convert", "idx", "images", "labels", "out")
    assert listing(monsoon) == ["images", "labels"]


def test_an_existing_output_is_kept(monsoon):
    write_pair(monsoon)
    kept = monsoon.write("out/data.mdb", "precious")
    assert "out already exists" in monsoon.fails("convert", "idx", "images", "labels", "out")
    assert kept.read_text() == "precious"


def test_a_failed_write_leaves_nothing(monsoon):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    write_pair(monsoon)
    line = monsoon.fails("convert", "idx", "images", "labels", "out", preexec_fn=limit)
    assert "cannot write out" in line
    assert listing(monsoon) == ["images", "labels"]


def test_the_bar_fits_the_terminal_and_ctrl_c_leaves_nothing(monsoon):
    write_pair(monsoon, labels=idx(np.zeros(10**6, np.uint8)))
    terminal, attached = pty.openpty()
    termios.tcsetwinsize(attached, (24, 50))
    os.set_blocking(terminal, False)
    shown = bytearray()
    with subprocess.Popen(
        [PROGRAM, "convert", "idx", "/dev/stdin", "labels", "out"],
        cwd=monsoon.folder,
        stdin=subprocess.PIPE,
        stderr=attached,
        env={**os.environ, "TERM": "xterm"},
        bufsize=0,
    ) as process:

        def feed_until_drawn():
            process.stdin.write(bytes(100_000))
            with contextlib.suppress(BlockingIOError):
                shown.extend(os.read(terminal, 4096))
            return re.search(rb"\r(\[[= ]+\] record \d+/1000000[^\x1b]*)\x1b\[K", shown)

        process.stdin.write(struct.pack(">4I", 0x803, 10**6, 100, 100))
        assert len(wait_until(feed_until_drawn, "the bar")[1]) < 50
        process.send_signal(signal.SIGINT)
    assert process.returncode == 1
    assert b"interrupted; out was not written" in os.read(terminal, 4096)
    assert listing(monsoon) == ["images", "labels"]
    os.close(terminal)
    os.close(attached)


def test_cifar(monsoon):
    image = bytes(range(256)) * 12
    for name, labels in {"a": [[1], [9]], "b": [[4]], "hundred": [[19, 99]]}.items():
        (monsoon.folder / name).write_bytes(b"".join(bytes(label) + image for label in labels))
    for number, (args, labels) in enumerate(
        [(["a", "b"], [1, 9, 4]), (["hundred"], [99]), (["--coarse", "hundred"], [19])]
    ):
        monsoon.run("convert", "cifar", *args, number)
        assert list(records(monsoon.folder / str(number)).values()) == [
            {CHANNELS: 3, HEIGHT: 32, WIDTH: 32, DATA: image, LABEL: label} for label in labels
        ]
    assert "one is CIFAR-10 and one" in monsoon.fails("convert", "cifar", "a", "hundred", "out")
    assert "b already exists" in monsoon.fails("convert", "cifar", "a", "b")


def test_images_from_a_folder_for_each_class(monsoon):
    for name, source in {"dog/1.png": "00", "café cat/x/2": "01", "dog/0.png": "02"}.items():
        shutil.copy(IMAGES / f"{source}.png", monsoon.write(f"root/{name}", ""))
    monsoon.write("root/dog/notes.txt", "good dogs")
    assert monsoon.run("convert", "images", "root", "out", "--encoded").stdout == (
        "0 café cat\n1 dog\n"
    )
    assert records(monsoon.folder / "out") == {
        key: {DATA: (IMAGES / f"{source}.png").read_bytes(), LABEL: label, ENCODED: 1}
        for key, source, label in [
            ("00000000_café cat/x/2", "01", 0),
            ("00000001_dog/0.png", "02", 1),
            ("00000002_dog/1.png", "00", 1),
        ]
    }
    monsoon.write("root/dog/3.jpg", "not found")
    assert "dog/3.jpg: not a PNG, JPEG" in monsoon.fails("convert", "images", "root", "again")


def test_images_from_a_list_resized_and_shuffled(monsoon):
    monsoon.write("list", "".join(f"{i:02}.png {i}\r\n" for i in range(7)))
    common = ["convert", "images", IMAGES, "list", "--gray", "--resize", "4x6"]
    monsoon.run(*common, "raw", "--shuffle")
    monsoon.run(*common, "encoded", "--encoded")
    written = records(monsoon.folder / "raw")
    labels = [record[LABEL] for record in written.values()]
    assert labels != sorted(labels) == list(range(7))
    for key, record in written.items():
        assert key.endswith(f"_{record[LABEL]:02}.png")
        assert (record[CHANNELS], record[HEIGHT], record[WIDTH]) == (1, 4, 6)
    for name in ("raw", "encoded"):
        monsoon.run("convert", "mean", name, f"{name}.mean")
    assert len({path.read_bytes() for path in monsoon.folder.glob("*.mean")}) == 1


def test_wrong_usage(monsoon):
    assert "did you mean images?" in monsoon.fails("convert", "image", status=2)
    assert "takes IMAGES LABELS OUT" in monsoon.fails("convert", "idx", "a", "b", status=2)
    assert "HEIGHTxWIDTH" in monsoon.fails("convert", "images", "a", "b", "--resize=0", status=2)


def test_flags_may_come_before_the_kind(monsoon):
    (monsoon.folder / "photos" / "one").mkdir(parents=True)
    (monsoon.folder / "photos/one/a.png").write_bytes(
        (ROOT / "test/files/palette.png").read_bytes()
    )
    monsoon.run("convert", "--resize", 8, "--gray", "images", "photos", "before")
    monsoon.run("convert", "images", "photos", "after", "--resize", 8, "--gray")
    before, after = (monsoon.folder / name / "data.mdb" for name in ("before", "after"))
    assert before.read_bytes() == after.read_bytes()
