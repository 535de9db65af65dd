/* A URL, a folder's index page, or any text that is redacted, which includes all that a job's tasks
 * print. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "lib/base/text.h"
#include "lib/storage/index_page.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = mn_format("%.*s", (int)size, (const char *)data);
    free(mn_redact(text));
    free(mn_redact_output(text));
    free(mn_url_local_path(text));
    free(mn_url_beside(text, "./../../name"));
    struct mn_listing names = {0};
    mn_index_add_page(&(struct mn_page_address){"http://h/a", "http://h/b/"}, text, &names);
    mn_listing_release(&names);
    struct mn_error err;
    if (mn_url_check(text, &err) == MN_OK && mn_url_is_remote(text)) {
        char *joined = mn_url_join(text, "a %41?#"), *name = mn_url_name(joined);
        assert(strcmp(name, "a %41?#") == 0);
        free(name);
        free(joined);
    }
    free(text);
    return 0;
}
