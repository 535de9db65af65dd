/* Tells what a file is from its contents, so that one given in the wrong place can be named. */
#pragma once

#include "lib/base/error.h"
#include "worker/engine/caffe/binary_format.h"

enum mn_file_kind {
    MN_FILE_UNKNOWN,
    MN_FILE_EMPTY,
    MN_FILE_FOLDER,
    MN_FILE_NET,
    MN_FILE_SOLVER,
    MN_FILE_MODEL,
    MN_FILE_STATE,
    MN_FILE_BLOB,
    MN_FILE_LIST, /* this and the next have no mark, and are never detected */
    MN_FILE_CIFAR,
    MN_FILE_LMDB,
    MN_FILE_LEVELDB,
    MN_FILE_HDF5,
    MN_FILE_NPY,
    MN_FILE_IDX,
    MN_FILE_IMAGE,
    MN_FILE_GZIP,
    MN_FILE_ZIP,
    MN_FILE_LFS_POINTER,
    MN_FILE_WEB_PAGE,
    MN_FILE_PARQUET,
    MN_FILE_SEQUENCE,
    MN_FILE_SPARK_OUTPUT,
    MN_FILE_ONNX,
};

enum mn_file_kind mn_file_kind_of(const char *path);
enum mn_file_kind mn_file_kind_of_bytes(struct mn_bytes bytes);

/* For after a failure to read `path` as `wanted`: if it is plainly something else, replaces the
 * error's text with what it is and where it belongs. Returns the error's code. */
int mn_file_kind_explain(const char *path, enum mn_file_kind wanted, struct mn_error *err);
