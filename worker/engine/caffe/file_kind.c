#include "worker/engine/caffe/file_kind.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/base/text_file.h"
#include "proto/caffe.pb-c.h"
#include "worker/engine/caffe/document.h"
#include "worker/engine/caffe/mapped_file.h"
#include "worker/engine/caffe/text_format_lexer.h"
#include "worker/engine/data/image.h"

enum { TEXT_SAMPLE_BYTES = 64 << 10 };

static const struct {
    const char *name, *advice;
} kinds[] = {
    [MN_FILE_EMPTY] = {"an empty file", NULL},
    [MN_FILE_FOLDER] = {"a folder", NULL},
    [MN_FILE_NET] = {"a net definition", "it goes with --model, or in a solver's net field"},
    [MN_FILE_SOLVER] = {"a solver definition", "it goes with --solver"},
    [MN_FILE_MODEL] = {"a trained model (.caffemodel)", "it goes with --weights"},
    [MN_FILE_STATE] = {"a solver state (.solverstate)", "it goes with --snapshot"},
    [MN_FILE_BLOB] = {"a single blob (.binaryproto)", "it goes in a layer's mean_file"},
    [MN_FILE_LIST] = {"a text file that lists files, one a line", NULL},
    [MN_FILE_CIFAR] = {"a binary batch of CIFAR", NULL},
    [MN_FILE_LMDB] = {"an LMDB database", "it goes in a Data layer's source"},
    [MN_FILE_LEVELDB] = {"a LevelDB database",
                         "rebuild it with `monsoon convert`, or with Caffe's --backend=lmdb"},
    [MN_FILE_HDF5] = {"an HDF5 file", "data in HDF5 goes in the list file of an HDF5Data layer"},
    [MN_FILE_NPY] = {"a NumPy array", NULL},
    [MN_FILE_IDX] = {"an IDX file", "`monsoon convert idx` makes an LMDB of it"},
    [MN_FILE_IMAGE] = {"an image", NULL},
    [MN_FILE_GZIP] = {"a gzip archive", "unpack it first"},
    [MN_FILE_ZIP] = {"a zip archive", NULL},
    [MN_FILE_LFS_POINTER] = {"a Git LFS pointer", "fetch the real file with `git lfs pull`"},
    [MN_FILE_WEB_PAGE] = {"a web page", "download the raw file"},
    [MN_FILE_PARQUET] = {"a Parquet DataFrame", "write its rows to an LMDB first"},
    [MN_FILE_SPARK_OUTPUT] = {"a DataFrame or SequenceFile saved by Spark",
                              "write its rows to an LMDB first"},
    [MN_FILE_ONNX] = {"an ONNX model", "only Caffe's own formats are read"},
    [MN_FILE_SEQUENCE] = {"a Hadoop SequenceFile", "write its records to an LMDB first"},
};

#define MAGIC(offset, text, kind)                                                                  \
    { offset, text, sizeof(text) - 1, kind }

static const struct {
    size_t offset;
    const char *bytes;
    size_t size;
    enum mn_file_kind kind;
} magics[] = {
    MAGIC(16, "\xde\xc0\xef\xbe", MN_FILE_LMDB),
    MAGIC(24, "\xde\xc0\xef\xbe", MN_FILE_LMDB), /* from LMDB 1.0 */
    MAGIC(0, "\x89HDF\r\n", MN_FILE_HDF5),
    MAGIC(0, "\x93NUMPY", MN_FILE_NPY),
    MAGIC(0, "\0\0\x08\x01", MN_FILE_IDX),
    MAGIC(0, "\0\0\x08\x03", MN_FILE_IDX),
    MAGIC(0, "\x1f\x8b", MN_FILE_GZIP),
    MAGIC(0, "PK\x03\x04", MN_FILE_ZIP),
    MAGIC(0, "version https://git-lfs", MN_FILE_LFS_POINTER),
    MAGIC(0, "<!DOCTYPE", MN_FILE_WEB_PAGE),
    MAGIC(0, "<!doctype", MN_FILE_WEB_PAGE),
    MAGIC(0, "<html", MN_FILE_WEB_PAGE),
    MAGIC(0, "PAR1", MN_FILE_PARQUET),
    MAGIC(0, "SEQ\x06", MN_FILE_SEQUENCE),
};

/* Caffe's binary files have no magic number, but their top-level fields differ. */
static enum mn_file_kind binary_kind(struct mn_bytes bytes) {
    enum mn_file_kind kind = MN_FILE_UNKNOWN;
    bool has_iteration = false, has_graph = false;
    struct mn_binary_field field;
    while (mn_binary_next(&bytes, &field)) {
        switch (field.tag) {
        case MN_TAG(1, VARINT): has_iteration = true; break;
        case MN_TAG(2, BYTES): kind = has_iteration ? MN_FILE_STATE : MN_FILE_MODEL; break;
        case MN_TAG(100, BYTES): kind = MN_FILE_MODEL; break;
        case MN_TAG(5, BYTES): kind = MN_FILE_BLOB; break;
        case MN_TAG(7, BYTES): has_graph = has_iteration; break;
        default: break;
        }
    }
    if (has_graph && kind != MN_FILE_BLOB) kind = MN_FILE_ONNX;
    return bytes.size ? MN_FILE_UNKNOWN : kind;
}

/* By a vote of the top-level fields, so that one misplaced field does not decide. */
static enum mn_file_kind text_kind(const char *text) {
    long depth = 0, net_fields = 0, solver_fields = 0;
    for (struct mn_lexer lexer = mn_lexer_start(text); lexer.kind != MN_TOKEN_END;
         mn_lexer_advance(&lexer)) {
        depth += mn_lexer_at(&lexer, "{") + mn_lexer_at(&lexer, "<");
        depth -= mn_lexer_at(&lexer, "}") + mn_lexer_at(&lexer, ">");
        if (depth != 0 || lexer.kind != MN_TOKEN_WORD) continue;
        struct mn_lexer next = lexer;
        mn_lexer_advance(&next);
        if (next.kind != MN_TOKEN_SYMBOL || !strchr(":{<", *next.start)) continue;
        struct mn_token_text name = mn_token_text(&lexer);
        net_fields += protobuf_c_message_descriptor_get_field_by_name(
                          &caffe__net_parameter__descriptor, name.text) != NULL;
        solver_fields += protobuf_c_message_descriptor_get_field_by_name(
                             &caffe__solver_parameter__descriptor, name.text) != NULL;
    }
    if (net_fields > 3 * solver_fields) return MN_FILE_NET;
    return solver_fields > 3 * net_fields + 1 ? MN_FILE_SOLVER : MN_FILE_UNKNOWN;
}

enum mn_file_kind mn_file_kind_of_bytes(struct mn_bytes bytes) {
    if (bytes.size == 0) return MN_FILE_EMPTY;
    for (size_t i = 0; i < MN_COUNT(magics); i++)
        if (bytes.size >= magics[i].offset + magics[i].size &&
            memcmp(bytes.data + magics[i].offset, magics[i].bytes, magics[i].size) == 0)
            return magics[i].kind;
    if (mn_image_format(bytes)) return MN_FILE_IMAGE;
    char *text;
    struct mn_error ignored;
    enum mn_file_kind kind = MN_FILE_UNKNOWN;
    if (mn_text_decode("", bytes.data, MN_MIN(bytes.size, (size_t)TEXT_SAMPLE_BYTES), &text,
                       &ignored) == MN_OK)
        kind = text_kind(text);
    free(text);
    return kind != MN_FILE_UNKNOWN ? kind : binary_kind(bytes);
}

static bool folder_holds(const char *folder, const char *name) {
    char *path = mn_format("%s/%s", folder, name);
    bool found = access(path, F_OK) == 0;
    free(path);
    return found;
}

enum mn_file_kind mn_file_kind_of(const char *path) {
    struct stat info;
    if (stat(path, &info) != 0) return MN_FILE_UNKNOWN;
    if (S_ISDIR(info.st_mode)) {
        if (folder_holds(path, "data.mdb")) return MN_FILE_LMDB;
        if (folder_holds(path, "_SUCCESS")) return MN_FILE_SPARK_OUTPUT;
        return folder_holds(path, "CURRENT") ? MN_FILE_LEVELDB : MN_FILE_FOLDER;
    }
    struct mn_mapped_file file;
    struct mn_error ignored;
    if (!S_ISREG(info.st_mode) || mn_mapped_file_open(path, &file, &ignored) != MN_OK)
        return MN_FILE_UNKNOWN;
    enum mn_file_kind kind = mn_file_kind_of_bytes(file.bytes);
    mn_mapped_file_close(&file);
    return kind;
}

int mn_file_kind_explain(const char *path, enum mn_file_kind wanted, struct mn_error *err) {
    enum mn_file_kind kind = mn_file_kind_of(path);
    if (kind == MN_FILE_UNKNOWN || kind == wanted) return err->code;
    const char *advice = kinds[kind].advice;
    return mn_fail(err, MN_EINVAL, "%s is %s, not %s%s%s", path, kinds[kind].name,
                   kinds[wanted].name, advice ? "; " : "", advice ? advice : "");
}
