"""Part of test_spark.py: the converters."""

import lmdb
import numpy as np
import pytest


def entries(path):
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as reading:
        return list(reading.cursor())


def write_photos(folder):
    """Returns each file's pixels, in RGB."""
    from PIL import Image

    names = ["cat/a b.png", "cat/é.PNG", "dog/c.png", "dog/deep/d%20.png"]
    photos = dict(zip(names, np.random.default_rng(1).integers(0, 256, (4, 4, 5, 3), np.uint8)))
    for name, pixels in photos.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, "PNG")
    (folder / "cat/notes.txt").write_text("not an image")
    return photos


def test_an_lmdb_comes_back_the_same_through_every_format(spark, ms, monsoon):
    from PIL import Image

    photos = write_photos(monsoon.folder / "my photos")
    monsoon.write("list.txt", "".join(f"{name} {7 - i}\n" for i, name in enumerate(photos)))
    monsoon.run("convert", "images", "my photos", "list.txt", "first")
    rows = ms.read_lmdb(spark, "first")
    for row, pixels in zip(rows.collect(), photos.values(), strict=True):
        assert (row.channels, row.height, row.width, row.encoded) == (3, 4, 5, False)
        assert bytes(row.data) == pixels[:, :, ::-1].tobytes()  # interleaved, blue first

    rows.write.parquet(f"{monsoon.folder}/parquet")
    ms.write_sequence_file(spark.read.parquet(f"{monsoon.folder}/parquet"), "sequence")
    rows = ms.read_sequence_file(spark, "sequence").orderBy("id")
    ms.write_lmdb(rows, "second")
    assert entries("second") == entries("first")

    ms.write_images(rows, "written")
    lines = [line.split() for line in (monsoon.folder / "written/labels.txt").open()]
    for (name, label), (i, pixels) in zip(lines, enumerate(photos.values()), strict=True):
        assert int(label) == 7 - i
        np.testing.assert_equal(np.asarray(Image.open(f"written/{name}")), pixels)
    again = ms.read_images(spark, "written").collect()
    assert {(row.id, row.label) for row in again} == set(map(tuple, lines))
    with pytest.raises(RuntimeError, match="second already exists"):
        ms.write_lmdb(rows, "second")


def test_image_folders_are_labelled_by_folder_or_by_list(spark, ms, monsoon, session_folder):
    photos = write_photos(session_folder / "far/my photos")
    root = "viewfs://cluster/far/my photos"
    rows = ms.read_images(spark, root)
    found = {row.id: (row.label, bytes(row.data)) for row in rows.collect()}
    assert found == {
        name: (
            str(int(name.startswith("dog"))),
            (session_folder / "far/my photos" / name).read_bytes(),
        )
        for name in photos
    }
    ms.write_lmdb(rows.orderBy("id"), "ours")
    monsoon.run("convert", "images", session_folder / "far/my photos", "theirs", "--encoded")
    assert [value for _, value in entries("ours")] == [value for _, value in entries("theirs")]

    monsoon.write("list.txt", '\ufeff# path, label\r\n"cat/a b.png" 3\r\n\r\n./dog/c.png 4 17\r\n')
    listed = ms.read_images(spark, root, "list.txt").collect()
    assert sorted((row.id, row.label) for row in listed) == [("17", "4"), ("cat/a b.png", "3")]
    monsoon.write("list.txt", "dog/c.png 1\ndog/x.png 2\n")
    with pytest.raises(RuntimeError, match=r'list.txt:2: there is no PNG or JPEG file "dog/x.png"'):
        ms.read_images(spark, root, "list.txt")

    monsoon.write("mixed/ant/a.BMP", "BM")
    with pytest.raises(RuntimeError, match=r'"ant/a.BMP" is no PNG or JPEG file'):
        ms.read_images(spark, monsoon.folder / "mixed")


def test_sequence_file_keys_are_java_s_own(spark, ms, monsoon):
    """The JVM writes the keys that we read, and reads those that we write."""
    java = spark.sparkContext._jvm

    def serialized(kind, *values):
        out = java.java.io.ByteArrayOutputStream()
        stream = java.java.io.ObjectOutputStream(out)
        stream.writeObject(kind(*values))
        stream.close()
        return bytes(out.toByteArray())

    name = "caf\u00e9 \0\U0001f600"
    pairs = [
        (serialized(java.scala.Tuple2, name, "3"), b"\xff\xd8\xff"),
        (serialized(java.scala.Tuple6, "raw", "-4", 1, 2, 2, False), b"abcd"),
    ]
    spark.sparkContext.parallelize(pairs, 1).saveAsSequenceFile(f"{monsoon.folder}/theirs")
    rows = ms.read_sequence_file(spark, "theirs")
    expected = [(name, "3", 0, 0, 0, True), ("raw", "-4", 1, 2, 2, False)]
    assert [tuple(row) for row in rows.collect()] == [
        (*key, value) for key, (_, value) in zip(expected, pairs)
    ]

    ms.write_sequence_file(rows, "ours")
    written = spark.sparkContext.sequenceFile(f"{monsoon.folder}/ours").collect()
    for (key, _), fields in zip(written, expected, strict=True):
        read = java.java.io.ObjectInputStream(java.java.io.ByteArrayInputStream(key)).readObject()
        assert tuple(read.productElement(index) for index in range(6)) == fields


def test_arrays_go_to_an_lmdb_that_only_the_driver_sees(spark, ms, monsoon):
    rows = [(str(number), number, [number / 2, -1.0, 3.0]) for number in range(5)]
    ms.write_lmdb(spark.createDataFrame(rows, "id string, label int, data array<double>"), "arrays")
    # Each process has a /proc/self of its own, so the executors find nothing there.
    found = ms.read_lmdb(spark, "file:/proc/self/cwd/arrays").collect()
    assert [(int(row.label), row.channels, row.data) for row in found] == [
        (label, 3, data) for _, label, data in rows
    ]
