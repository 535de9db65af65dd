/* A prototxt, read as a net and as a solver. A comment on its first line serves as an override. */
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "worker/engine/caffe/net_spec.h"
#include "worker/engine/caffe/solver_check.h"
#include "worker/engine/caffe/text_format.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = mn_fuzz_file(data, size);
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    struct mn_net_spec *net;
    struct mn_document *solver;
    struct mn_error err;
    mn_net_spec_read(path, &state, &net, &err);
    mn_net_spec_free(net);

    if (mn_text_format_read(path, &caffe__solver_parameter__descriptor, &solver, &err) != MN_OK)
        return 0;
    char *comment = size && *data == '#' ? strndup((const char *)data + 1, size - 1) : NULL;
    if (comment) comment[strcspn(comment, "\n")] = '\0';
    if (!comment || mn_text_format_override(solver, comment, &err) == MN_OK)
        mn_solver_check(mn_document_root(solver), &err);
    free(comment);
    mn_document_free(solver);
    return 0;
}
