/* A list of files, with and without labels. */
#include <assert.h>

#include "fuzz.h"
#include "worker/engine/data/list_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = mn_fuzz_file(data, size);
    for (int has_labels = 0; has_labels < 2; has_labels++) {
        struct mn_list list;
        struct mn_error err;
        mn_list_read(path, &(struct mn_list_rules){.has_labels = has_labels}, &list, &err);
        for (size_t i = 0; i < list.count; i++) assert(*list.entries[i].path);
        mn_list_release(&list);
    }
    return 0;
}
