#include "lib/base/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

static int load(const struct mn_library *library, struct mn_error *err) {
    void *handle = dlopen(library->file, RTLD_NOW | RTLD_LOCAL |
                                             (library->prefers_own_symbols ? RTLD_DEEPBIND : 0));
    if (!handle)
        return mn_fail(err, MN_EIO, "cannot load the library %s: %s", library->file, dlerror());
    for (size_t i = 0; library->names && library->names[i]; i++) {
        void *address = dlsym(handle, library->names[i]);
        if (!address)
            return mn_fail(err, MN_EINVAL, "the library %s is too old: it lacks %s", library->file,
                           library->names[i]);
        memcpy((char *)library->addresses + i * sizeof address, &address, sizeof address);
    }
    if (library->start && !library->start())
        return mn_fail(err, MN_EIO, "the library %s does not start", library->file);
    return MN_OK;
}

int mn_library_load(struct mn_library *library, struct mn_error *err) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (library->is_loaded) return MN_OK;
    pthread_mutex_lock(&lock);
    int code = library->is_loaded ? MN_OK : load(library, err);
    library->is_loaded = code == MN_OK;
    pthread_mutex_unlock(&lock);
    return code;
}
