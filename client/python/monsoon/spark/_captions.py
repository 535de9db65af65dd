"""COCO-style captions, as the columns that CaffeOnSpark's captioning net reads.

Token 0 starts and ends a sentence, and token N is word N - 1 of the vocabulary.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from ..errors import MonsoonError
from ._columns import Column, Finder, Row, blame_row, with_columns
from ._executors import checked, context_of, on_executors, one_message
from ._image_folders import expect_files, read_files
from ._places import PathLike, Place

_UNKNOWN = "UNK"
_BOUNDARY, _UNKNOWN_TOKEN, _IGNORED = 0, 1, -1
_SENTENCES = ("input_sentence", "cont_sentence", "target_sentence")


def _words(caption: str) -> list[str]:
    """Runs of letters, and runs of other signs, without a last full stop."""
    words = re.findall(r"\w+|[^\w\s]+", caption.lower())
    return words[:-1] if words[-1:] == ["."] else words


def _list_captions(document: Any) -> list[Row]:
    images = {
        image["id"]: (str(image["file_name"]), image.get("height"), image.get("width"))
        for image in document["images"]
    }
    if "annotations" not in document:
        return [(str(name), *image, None) for name, image in images.items()]
    for note in document["annotations"]:
        if note["image_id"] not in images:
            raise MonsoonError(f"caption {note['id']} is of image {note['image_id']}, not listed")
    return [
        (str(note["id"]), *images[note["image_id"]], note["caption"])
        for note in document["annotations"]
    ]


def read_coco(spark: SparkSession, captions: PathLike, images: PathLike | None = None) -> DataFrame:
    """A row of id, file, height, width and caption for each caption, or if none for each image.

    With `images`, their folder, the rows also have `data` and a `label` of 0.
    """
    context = context_of(spark)
    place = Place(context, captions)
    try:
        entries = _list_captions(json.loads(place.read()))
        schema = "id string, file string, height int, width int, caption string"
        frame = spark.createDataFrame(entries, schema)
    except KeyError as error:
        raise MonsoonError(f"{place} is not in COCO's format: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise MonsoonError(f"{place} is not in COCO's format: {error}") from None
    if images is None:
        return frame
    folder = Place(context, images)
    files = read_files(spark, folder)
    with one_message(f"cannot list {folder}"):
        expect_files(frame, files, folder)
    data = sql.struct("height", "width", sql.col("content").alias("image")).alias("data")
    return files.join(sql.broadcast(frame), "file").select(
        *frame.columns, data, sql.lit(0).alias("label")
    )


def _captions(rows: Iterable[Row], column: Column, ids: Column | None) -> Iterator[tuple[Row, str]]:
    for number, row in enumerate(rows):
        if row[column.index] is None:
            raise blame_row(column.fail("is null"), row, number, ids)
        yield row, row[column.index]


def _count_words(rows: Iterable[Row], column: Column, ids: Column | None) -> Iterator[Counter[str]]:
    yield Counter(word for _, caption in _captions(rows, column, ids) for word in _words(caption))


def build_vocabulary(
    frame: DataFrame, size: int | None = None, column: str = "caption"
) -> list[str]:
    """The word UNK, then the words from the commonest down: `size` in all, at most.

    An Embed layer for its tokens needs an input_dim of its length plus one.
    """
    if size is not None and size < 1:
        raise MonsoonError(f"a vocabulary's size must be 1 or more, not {size}")
    finder = Finder(frame)
    count = on_executors(_count_words, finder.need(column, "text"), finder.id_column())
    counts: Counter[str] = Counter()
    with one_message("cannot count the words"):
        for part in checked(finder.selected().rdd.mapPartitions(count).collect()):
            counts.update(part)
    return [_UNKNOWN, *sorted(counts, key=lambda word: (-counts[word], word))][:size]


def _encode(
    rows: Iterable[Row], column: Column, ids: Column | None, vocabulary: list[str], length: int
) -> Iterator[Row]:
    numbers = {word: number for number, word in enumerate(vocabulary, 1)}
    for row, caption in _captions(rows, column, ids):
        tokens = [numbers.get(word, _UNKNOWN_TOKEN) for word in _words(caption)][: length - 1]
        spare = length - 1 - len(tokens)
        yield (
            *row,
            [_BOUNDARY, *tokens] + [_BOUNDARY] * spare,
            [0] + [1] * len(tokens) + [0] * spare,
            [*tokens, _BOUNDARY] + [_IGNORED] * spare,
        )


def encode_captions(
    frame: DataFrame, vocabulary: Sequence[str], length: int, column: str = "caption"
) -> DataFrame:
    """Adds input_sentence, cont_sentence and target_sentence, each of `length` integers.

    A caption is cut to `length` - 1 words. The target is padded with -1, for an ignore_label.
    """
    if length < 2:
        raise MonsoonError(f"a sentence's length must be 2 or more, not {length}")
    if list(vocabulary[:1]) != [_UNKNOWN]:
        raise MonsoonError(f'a vocabulary is a list of words that starts with "{_UNKNOWN}"')
    finder = Finder(frame, narrows=False)
    arguments = finder.need(column, "text"), finder.id_column(), list(vocabulary), length
    encode = on_executors(_encode, *arguments, lazy=True)
    return with_columns(frame, _SENTENCES, types.ArrayType(types.IntegerType()), encode)


def decode_captions(
    frame: DataFrame,
    vocabulary: Sequence[str],
    column: str = "target_sentence",
    output: str = "decoded",
) -> DataFrame:
    """Adds the text of a column of tokens, up to the end of the sentence."""
    finder = Finder(frame, narrows=False)
    arguments = finder.need(column, "an array of numbers"), finder.id_column(), list(vocabulary)
    decode = on_executors(_decode, *arguments, lazy=True)
    return with_columns(frame, [output], types.StringType(), decode)


def _decode(
    rows: Iterable[Row], column: Column, ids: Column | None, vocabulary: list[str]
) -> Iterator[Row]:
    for number, row in enumerate(rows):
        try:
            tokens = [int(token) for token in column.floats(row, whole=True)]
            if max(tokens, default=0) > len(vocabulary):
                raise column.fail(f"holds {max(tokens)}, past the vocabulary's {len(vocabulary)}")
        except MonsoonError as error:
            raise blame_row(error, row, number, ids) from None
        end = next((at for at, token in enumerate(tokens) if at and token <= 0), len(tokens))
        yield (*row, " ".join(vocabulary[token - 1] for token in tokens[:end] if token > 0))
