"""Caffe nets on a Spark cluster: an MLlib Estimator and Model, and CaffeOnSpark's data formats."""

try:
    from ._captions import build_vocabulary, decode_captions, encode_captions, read_coco
    from ._image_folders import read_images, write_images
    from ._lmdb import read_lmdb, write_lmdb
    from ._sequence_files import read_sequence_file, write_sequence_file
    from .estimator import CaffeEstimator
    from .model import CaffeModel
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"monsoon.spark needs the module {_error.name}; install monsoon with its [spark] extra",
        name=_error.name,
    ) from None

__all__ = [
    "CaffeEstimator",
    "CaffeModel",
    "build_vocabulary",
    "decode_captions",
    "encode_captions",
    "read_coco",
    "read_images",
    "read_lmdb",
    "read_sequence_file",
    "write_images",
    "write_lmdb",
    "write_sequence_file",
]
