#include "worker/engine/data/source_file.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/blob.h"

char *mn_source_resolve(const char *written, const char *named_in) {
    if (mn_url_is_remote(written)) return mn_copy_text(written);
    /* monsoon.spark gives each worker its data in a folder of its own, and writes a source as
     * "$MONSOON_STAGED/NAME". */
    static const char prefix[] = "$MONSOON_STAGED/";
    const char *staged = getenv("MONSOON_STAGED");
    if (staged && strncmp(written, prefix, strlen(prefix)) == 0)
        return mn_format("%s/%s", staged, written + strlen(prefix));
    char *local = mn_url_local_path(written), *path = mn_path_resolve(local, named_in);
    free(local);
    return path;
}

int mn_source_read_blob(const char *written, const char *named_in, struct mn_shape *shape,
                        float **values, struct mn_error *err) {
    char *location = mn_source_resolve(written, named_in), *path;
    int code = mn_cache_localize(location, &path, NULL, err);
    if (code == MN_OK && mn_blob_file_read(path, shape, values, err) != MN_OK)
        code = mn_cache_explain(err);
    free(path);
    free(location);
    return code;
}
