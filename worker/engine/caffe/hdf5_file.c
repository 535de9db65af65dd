#include "worker/engine/caffe/hdf5_file.h"

#include <hdf5.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/guard.h"
#include "lib/base/library.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    CHUNK_CACHE_BYTES = 32 << 20,
    CHUNK_CACHE_SLOTS = 10007,
    KEPT_SETS = 16,
    LONGEST_TEXT = 8192,
    LARGEST_CHUNK_VALUES = 1 << 20,
};

#define SYMBOLS(X)                                                                                 \
    X(H5dont_atexit)                                                                               \
    X(H5open)                                                                                      \
    X(H5Eset_auto2)                                                                                \
    X(H5Pcreate)                                                                                   \
    X(H5Pset_cache)                                                                                \
    X(H5Pset_file_locking)                                                                         \
    X(H5Pclose)                                                                                    \
    X(H5Fopen)                                                                                     \
    X(H5Fclose)                                                                                    \
    X(H5Lexists)                                                                                   \
    X(H5Gget_info_by_name)                                                                         \
    X(H5Lget_name_by_idx)                                                                          \
    X(H5Dopen2)                                                                                    \
    X(H5Dclose)                                                                                    \
    X(H5Dget_space)                                                                                \
    X(H5Dget_type)                                                                                 \
    X(H5Dread)                                                                                     \
    X(H5Tget_class)                                                                                \
    X(H5Tget_size)                                                                                 \
    X(H5Tis_variable_str)                                                                          \
    X(H5Tclose)                                                                                    \
    X(H5Sget_simple_extent_ndims)                                                                  \
    X(H5Sget_simple_extent_dims)                                                                   \
    X(H5Sselect_hyperslab)                                                                         \
    X(H5Screate_simple)                                                                            \
    X(H5Sclose)                                                                                    \
    X(H5T_NATIVE_FLOAT_g)                                                                          \
    X(H5T_NATIVE_INT32_g)                                                                          \
    X(H5P_CLS_FILE_ACCESS_ID_g)                                                                    \
    X(H5P_CLS_DATASET_CREATE_ID_g)                                                                 \
    X(H5Fcreate)                                                                                   \
    X(H5Fflush)                                                                                    \
    X(H5Pset_chunk)                                                                                \
    X(H5Dcreate2)                                                                                  \
    X(H5Dset_extent)                                                                               \
    X(H5Dwrite)

static bool start_library(void);
MN_LIBRARY(h5, MN_HDF5_LIBRARY, SYMBOLS, start_library);

/* The library is not always built for threads. After a fault its state is unknown for good. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_in_call;

/* An open data set keeps its cache of unpacked chunks. */
struct data_set {
    char *name;
    hid_t id, space, type;
    struct mn_shape shape;
};

struct mn_hdf5_file {
    hid_t id;
    struct data_set sets[KEPT_SETS];
    size_t opened_count;
};

/* The arguments of every kind of call, which all run under the lock and a guard. */
struct call {
    struct mn_hdf5_file *file;
    const char *name;
    size_t first_row, count;
    void *out;
    const struct mn_shape *shape;
    const float *values;
    int (*work)(struct call *call, struct mn_error *err);
};

static bool start_library(void) {
    h5.H5dont_atexit();
    h5.H5open();
    return true;
}

static int attempt_call(void *context, struct mn_error *err) {
    struct call *call = context;
    is_in_call = true;
    h5.H5Eset_auto2(H5E_DEFAULT, NULL, NULL); /* holds for one thread */
    int code = call->work(call, err);
    is_in_call = false;
    return code;
}

static int run(struct call *call, struct mn_error *err) {
    pthread_mutex_lock(&lock);
    int code = mn_library_load(&h5_library, err);
    if (is_in_call) code = mn_fail(err, MN_EIO, "a damaged HDF5 file was read before");
    if (code == MN_OK) code = mn_guard_run(attempt_call, call, "it", err);
    pthread_mutex_unlock(&lock);
    return code;
}

static int open_file(struct call *call, struct mn_error *err) {
    if (access(call->name, R_OK) != 0) return mn_fail_errno(err, "cannot open it");
    hid_t options = h5.H5Pcreate(*h5.H5P_CLS_FILE_ACCESS_ID_g);
    h5.H5Pset_cache(options, 0, CHUNK_CACHE_SLOTS, CHUNK_CACHE_BYTES, 1);
    h5.H5Pset_file_locking(options, false, true); /* network file systems may have no locks */
    call->file->id =
        h5.H5Fopen(call->name, 0 /* read only; the macro calls the library */, options);
    h5.H5Pclose(options);
    if (call->file->id >= 0) return MN_OK;
    return mn_fail(err, MN_EINVAL, "it is truncated, damaged or not an HDF5 file");
}

static int start(struct call *call, struct mn_hdf5_file **out, struct mn_error *err) {
    call->file = mn_alloc(1, sizeof *call->file);
    mn_guard_install();
    int code = run(call, err);
    if (code != MN_OK) free(call->file);
    *out = code == MN_OK ? call->file : NULL;
    return code;
}

int mn_hdf5_open(const char *path, struct mn_hdf5_file **out, struct mn_error *err) {
    return start(&(struct call){.name = path, .work = open_file}, out, err);
}

static void close_set(struct data_set *set) {
    if (!set->name) return;
    h5.H5Tclose(set->type);
    h5.H5Sclose(set->space);
    h5.H5Dclose(set->id);
    free(set->name);
    set->name = NULL;
}

static int close_file(struct call *call, struct mn_error *err) {
    (void)err;
    for (size_t i = 0; i < KEPT_SETS; i++) close_set(&call->file->sets[i]);
    h5.H5Fclose(call->file->id);
    return MN_OK;
}

void mn_hdf5_free(struct mn_hdf5_file *file) {
    struct mn_error ignored;
    if (file) run(&(struct call){file, .work = close_file}, &ignored);
    free(file);
}

static int find_link(struct call *call, struct mn_error *err) {
    if (h5.H5Lexists(call->file->id, call->name, H5P_DEFAULT) > 0) return MN_OK;
    return mn_fail(err, MN_EINVAL, "it has no \"%s\"", call->name);
}

bool mn_hdf5_has(struct mn_hdf5_file *file, const char *name) {
    struct mn_error ignored;
    return run(&(struct call){file, name, .work = find_link}, &ignored) == MN_OK;
}

static int list_group(struct call *call, struct mn_error *err) {
    H5G_info_t info;
    if (h5.H5Gget_info_by_name(call->file->id, call->name, &info, H5P_DEFAULT) < 0)
        return mn_fail(err, MN_EINVAL, "it has no group \"%s\"", call->name);
    for (; call->count < info.nlinks; call->count++) {
        char name[LONGEST_TEXT];
        if (h5.H5Lget_name_by_idx(call->file->id, call->name, H5_INDEX_NAME, H5_ITER_INC,
                                  call->count, name, sizeof name, H5P_DEFAULT) < 0)
            return mn_fail(err, MN_EINVAL, "its group \"%s\" is damaged", call->name);
        call->out = mn_resize(call->out, call->count + 1, sizeof(char *));
        ((char **)call->out)[call->count] = mn_copy_text(name);
    }
    return MN_OK;
}

int mn_hdf5_list(struct mn_hdf5_file *file, const char *group, char ***names, size_t *count,
                 struct mn_error *err) {
    struct call call = {file, group, .work = list_group};
    int code = run(&call, err);
    *names = call.out;
    *count = call.count;
    return code;
}

static bool read_shape(struct data_set *set) {
    hsize_t dims[MN_MAX_RANK];
    int64_t count = 1;
    set->shape = (struct mn_shape){.rank = h5.H5Sget_simple_extent_ndims(set->space)};
    if (set->shape.rank < 0 || set->shape.rank > MN_MAX_RANK ||
        h5.H5Sget_simple_extent_dims(set->space, dims, NULL) < 0)
        return false;
    for (int axis = 0; axis < set->shape.rank; axis++) {
        if (__builtin_mul_overflow(count, MN_MAX(dims[axis], 1), &count)) return false;
        set->shape.dims[axis] = (int64_t)dims[axis];
    }
    return true;
}

static int open_set(const struct call *call, struct data_set **out, struct mn_error *err) {
    struct mn_hdf5_file *file = call->file;
    for (*out = file->sets; *out < file->sets + KEPT_SETS; ++*out)
        if ((*out)->name && strcmp((*out)->name, call->name) == 0) return MN_OK;
    struct data_set *set = *out = &file->sets[file->opened_count++ % KEPT_SETS];
    close_set(set);
    set->id = h5.H5Dopen2(file->id, call->name, H5P_DEFAULT);
    if (set->id < 0) return mn_fail(err, MN_EINVAL, "it has no data set \"%s\"", call->name);
    set->name = mn_copy_text(call->name);
    set->space = h5.H5Dget_space(set->id);
    set->type = h5.H5Dget_type(set->id);
    if (read_shape(set)) return MN_OK;
    close_set(set);
    return mn_fail(err, MN_EINVAL, "data set \"%s\" is damaged, or has more than %d axes",
                   call->name, MN_MAX_RANK);
}

static int get_shape(struct call *call, struct mn_error *err) {
    struct data_set *set;
    MN_TRY(open_set(call, &set, err));
    H5T_class_t class = h5.H5Tget_class(set->type);
    if (class != H5T_INTEGER && class != H5T_FLOAT)
        return mn_fail(err, MN_EINVAL, "data set \"%s\" must hold integers or floats", call->name);
    *(struct mn_shape *)call->out = set->shape;
    return MN_OK;
}

int mn_hdf5_shape(struct mn_hdf5_file *file, const char *name, struct mn_shape *shape,
                  struct mn_error *err) {
    return run(&(struct call){file, name, .out = shape, .work = get_shape}, err);
}

static int unreadable(const struct call *call, struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "data set \"%s\" is damaged, or packed by an unknown filter",
                   call->name);
}

static int read_rows(struct call *call, struct mn_error *err) {
    struct data_set *set;
    MN_TRY(open_set(call, &set, err));
    hsize_t start[MN_MAX_RANK] = {call->first_row}, dims[MN_MAX_RANK] = {call->count};
    for (int axis = 1; axis < set->shape.rank; axis++) dims[axis] = (hsize_t)set->shape.dims[axis];
    hid_t rows = h5.H5Screate_simple(set->shape.rank, dims, NULL);
    bool was_read =
        (set->shape.rank == 0 ||
         h5.H5Sselect_hyperslab(set->space, H5S_SELECT_SET, start, NULL, dims, NULL) >= 0) &&
        h5.H5Dread(set->id, *h5.H5T_NATIVE_FLOAT_g, rows, set->space, H5P_DEFAULT, call->out) >= 0;
    h5.H5Sclose(rows);
    return was_read ? MN_OK : unreadable(call, err);
}

int mn_hdf5_read(struct mn_hdf5_file *file, const char *name, size_t first_row, size_t row_count,
                 float *out, struct mn_error *err) {
    return run(&(struct call){file, name, first_row, row_count, .out = out, .work = read_rows},
               err);
}

static int read_integer(struct call *call, struct mn_error *err) {
    struct data_set *set;
    MN_TRY(open_set(call, &set, err));
    if (mn_shape_count(&set->shape) != 1 ||
        h5.H5Dread(set->id, *h5.H5T_NATIVE_INT32_g, H5S_ALL, H5S_ALL, H5P_DEFAULT, call->out) < 0)
        return unreadable(call, err);
    return MN_OK;
}

int mn_hdf5_read_integer(struct mn_hdf5_file *file, const char *name, int32_t *out,
                         struct mn_error *err) {
    return run(&(struct call){file, name, .out = out, .work = read_integer}, err);
}

static int read_text(struct call *call, struct mn_error *err) {
    struct data_set *set;
    char text[LONGEST_TEXT] = "";
    MN_TRY(open_set(call, &set, err));
    if (mn_shape_count(&set->shape) != 1 || h5.H5Tget_class(set->type) != H5T_STRING ||
        h5.H5Tis_variable_str(set->type) != 0 || h5.H5Tget_size(set->type) >= sizeof text ||
        h5.H5Dread(set->id, set->type, H5S_ALL, H5S_ALL, H5P_DEFAULT, text) < 0)
        return unreadable(call, err);
    call->out = mn_copy_text(text);
    return MN_OK;
}

int mn_hdf5_read_text(struct mn_hdf5_file *file, const char *name, char **out,
                      struct mn_error *err) {
    struct call call = {file, name, .work = read_text};
    int code = run(&call, err);
    *out = call.out;
    return code;
}

static int create_file(struct call *call, struct mn_error *err) {
    call->file->id = h5.H5Fcreate(call->name, 2 /* truncate; the macro calls the library */,
                                  H5P_DEFAULT, H5P_DEFAULT);
    if (call->file->id >= 0) return MN_OK;
    return mn_fail(err, MN_EIO,
                   "cannot create it: its folder is absent or read-only, or it is in use");
}

int mn_hdf5_create(const char *path, struct mn_hdf5_file **out, struct mn_error *err) {
    return start(&(struct call){.name = path, .work = create_file}, out, err);
}

static hid_t create_growing_set(hid_t file, const char *name, const struct mn_shape *rows) {
    hsize_t empty[MN_MAX_RANK], most[MN_MAX_RANK], chunk[MN_MAX_RANK];
    hsize_t room = LARGEST_CHUNK_VALUES;
    for (int i = rows->rank - 1; i >= 0; i--) {
        empty[i] = i ? (hsize_t)rows->dims[i] : 0;
        most[i] = i ? empty[i] : H5S_UNLIMITED;
        chunk[i] = MN_MIN((hsize_t)rows->dims[i], room);
        room /= chunk[i];
    }
    hid_t space = h5.H5Screate_simple(rows->rank, empty, most);
    hid_t options = h5.H5Pcreate(*h5.H5P_CLS_DATASET_CREATE_ID_g);
    h5.H5Pset_chunk(options, rows->rank, chunk);
    hid_t set =
        h5.H5Dcreate2(file, name, *h5.H5T_NATIVE_FLOAT_g, space, H5P_DEFAULT, options, H5P_DEFAULT);
    h5.H5Pclose(options);
    h5.H5Sclose(space);
    return set;
}

static int write_rows(struct call *call, struct mn_error *err) {
    hsize_t first[MN_MAX_RANK] = {call->first_row}, size[MN_MAX_RANK], total[MN_MAX_RANK];
    for (int i = 0; i < call->shape->rank; i++) {
        size[i] = (hsize_t)call->shape->dims[i];
        total[i] = first[i] + size[i];
    }
    hid_t set = call->first_row ? h5.H5Dopen2(call->file->id, call->name, H5P_DEFAULT)
                                : create_growing_set(call->file->id, call->name, call->shape);
    bool is_written = h5.H5Dset_extent(set, total) >= 0;
    hid_t from = h5.H5Screate_simple(call->shape->rank, size, NULL), to = h5.H5Dget_space(set);
    is_written = is_written &&
                 h5.H5Sselect_hyperslab(to, H5S_SELECT_SET, first, NULL, size, NULL) >= 0 &&
                 h5.H5Dwrite(set, *h5.H5T_NATIVE_FLOAT_g, from, to, H5P_DEFAULT, call->values) >= 0;
    h5.H5Sclose(to);
    h5.H5Sclose(from);
    is_written &= h5.H5Dclose(set) >= 0;
    if (is_written && h5.H5Fflush(call->file->id, H5F_SCOPE_LOCAL) >= 0) return MN_OK;
    return mn_fail(err, MN_EIO, "cannot write \"%s\"; is the disk full?", call->name);
}

int mn_hdf5_append(struct mn_hdf5_file *file, const char *name, size_t first_row,
                   const struct mn_shape *shape, const float *values, struct mn_error *err) {
    struct call call = {
        file, name, .first_row = first_row, .shape = shape, .values = values, .work = write_rows};
    return run(&call, err);
}
