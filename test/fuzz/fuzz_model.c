/* A binary file, read as a model, a solver state, a mean and an npy array. */
#include <stdlib.h>

#include "fuzz.h"
#include "lib/base/memory.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/data/npy.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    /* That would fuzz the HDF5 library. */
    if (mn_file_kind_of_bytes((struct mn_bytes){data, size}) == MN_FILE_HDF5) return -1;
    const char *path = mn_fuzz_file(data, size);
    Caffe__LayerParameter layer = CAFFE__LAYER_PARAMETER__INIT;
    layer.name = "ip"; /* as in the snapshots of test/files */
    struct mn_param param[] = {{"ip", .shape = {2, {3, 4}}}, {"ip", .shape = {1, {3}}}};
    struct mn_param_owner owner = {&layer, 2, (size_t[]){0, 1},
                                   (struct mn_shape[]){param[0].shape, param[1].shape}};
    struct mn_param_table table = {"net", 2, param, 1, &owner};
    float weights[12], bias[3], *values[] = {weights, bias}, *mean;
    struct mn_solver_state state;
    struct mn_shape shape;
    struct mn_npy *array;
    struct mn_error err;
    mn_model_load(path, &table, values, NULL, &err);
    mn_solver_state_load(path, &table, 1, values, &state, &err);
    mn_blob_file_read(path, &shape, &mean, &err);
    if (mn_npy_open(path, &array, &err) == MN_OK) {
        size_t count = mn_shape_count(mn_npy_shape(array)), last = MN_MIN(count, MN_COUNT(weights));
        mn_npy_read(array, count - last, last, weights);
    }
    mn_npy_free(array);
    free(state.model_path);
    free(mean);
    return 0;
}
