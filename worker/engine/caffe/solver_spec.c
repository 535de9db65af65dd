#include "worker/engine/caffe/solver_spec.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/forks.h"
#include "worker/engine/caffe/solver_check.h"
#include "worker/engine/caffe/text_format.h"

struct mn_solver_spec {
    struct mn_document *document;
    Caffe__SolverParameter *settings;
    struct mn_net_spec *train_net;
    struct mn_net_spec **test_nets;
    size_t test_net_count;
    char *weights_paths;
};

/* One of the ways to name a net: `path` or `net` is set, or neither if `field` is absent. */
struct net_source {
    const char *field;
    const char *path;
    Caffe__NetParameter *net;
};

static int open_net(const struct mn_solver_spec *spec, struct net_source source, Caffe__Phase phase,
                    const Caffe__NetState *written, struct mn_net_spec **out,
                    struct mn_error *err) {
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = phase;
    mn_net_state_merge(spec->document, &state, written);
    if (source.net) return mn_net_spec_inline(spec->document, source.net, &state, out, err);
    char *path = mn_path_resolve(source.path, mn_document_path(spec->document));
    int code = mn_net_spec_read(path, &state, out, err);
    /* An error that is not at a place in the net is about the solver's choice of file. */
    if (code != MN_OK &&
        (strncmp(err->text, path, strlen(path)) != 0 || err->text[strlen(path)] != ':'))
        mn_place_blame(mn_place_of(spec->settings, source.field), err);
    free(path);
    return code;
}

static int open_train_net(struct mn_solver_spec *spec, struct mn_error *err) {
    const Caffe__SolverParameter *solver = spec->settings;
    const struct net_source sources[] = {
        {"net", solver->net, NULL},
        {"net_param", NULL, solver->net_param},
        {"train_net", solver->train_net, NULL},
        {"train_net_param", NULL, solver->train_net_param},
    };
    const struct net_source *chosen = NULL;
    for (const struct net_source *source = sources; source < sources + MN_COUNT(sources);
         source++) {
        if (!source->path && !source->net) continue;
        if (chosen)
            return mn_solver_refuse(solver, source->field, err,
                                    "%s and %s both name the net to train; keep one", chosen->field,
                                    source->field);
        chosen = source;
    }
    if (!chosen)
        return mn_solver_refuse(solver, NULL, err, "the solver names no net; add net: \"FILE\"");
    return open_net(spec, *chosen, CAFFE__PHASE__TRAIN, solver->train_state, &spec->train_net, err);
}

/* Caffe's order: nets written inline, then files, then the general net for each test_iter left. */
static struct net_source test_net_source(const Caffe__SolverParameter *solver, size_t index) {
    if (index < solver->n_test_net_param)
        return (struct net_source){"test_net_param", NULL, solver->test_net_param[index]};
    index -= solver->n_test_net_param;
    if (index < solver->n_test_net)
        return (struct net_source){"test_net", solver->test_net[index], NULL};
    return (struct net_source){solver->net ? "net" : "net_param", solver->net, solver->net_param};
}

/* CaffeOnSpark's solvers turn tests off by a test_interval or test_iter of 0. */
static bool tests_are_off(const Caffe__SolverParameter *solver) {
    return (solver->has_test_interval && solver->test_interval == 0) ||
           (solver->n_test_iter == 1 && solver->test_iter[0] == 0);
}

static int check_tests(const Caffe__SolverParameter *solver, struct mn_error *err) {
    size_t count = solver->n_test_iter, named = solver->n_test_net_param + solver->n_test_net;
    if (count < named || (count > named && !solver->net && !solver->net_param))
        return mn_solver_refuse(solver, count ? "test_iter" : "test_net", err,
                                "each test net needs one test_iter, but the solver has %zu test "
                                "net(s) and %zu test_iter",
                                named, count);
    if (solver->n_test_state && solver->n_test_state != count)
        return mn_solver_refuse(solver, "test_state", err,
                                "give one test_state for each test_iter (%zu) or none, not %zu",
                                count, solver->n_test_state);
    if (count && !solver->test_interval)
        return mn_solver_refuse(solver, "test_iter", err, "test_iter needs a test_interval");
    for (size_t i = 0; i < count; i++)
        if (solver->test_iter[i] < 1)
            return mn_solver_refuse(solver, "test_iter", err, "test_iter must be 1 or more, not %d",
                                    solver->test_iter[i]);
    return MN_OK;
}

static int open_test_nets(struct mn_solver_spec *spec, struct mn_error *err) {
    Caffe__SolverParameter *solver = spec->settings;
    if (tests_are_off(solver)) {
        solver->n_test_iter = 0;
        return MN_OK;
    }
    MN_TRY(check_tests(solver, err));
    spec->test_net_count = solver->n_test_iter;
    spec->test_nets = mn_alloc(spec->test_net_count, sizeof *spec->test_nets);
    for (size_t i = 0; i < spec->test_net_count; i++)
        MN_TRY(open_net(spec, test_net_source(solver, i), CAFFE__PHASE__TEST,
                        solver->n_test_state ? solver->test_state[i] : NULL, &spec->test_nets[i],
                        err));
    return MN_OK;
}

/* Takes `path`. */
static void add_weights_path(struct mn_solver_spec *spec, char *path) {
    char *before = spec->weights_paths;
    spec->weights_paths = mn_format("%s%s%s", before ? before : "", before ? "," : "", path);
    free(before);
    free(path);
}

/* As in Caffe, an entry may name several files, with commas and blanks between them. */
static void find_weights(struct mn_solver_spec *spec, const char *entry) {
    const char *solver_path = mn_document_path(spec->document);
    char *whole =
        mn_url_is_remote(entry) ? mn_copy_text(entry) : mn_path_resolve(entry, solver_path);
    if (mn_url_is_remote(entry) || (*entry && access(whole, F_OK) == 0)) {
        add_weights_path(spec, whole);
        return;
    }
    free(whole);
    for (size_t bytes; *(entry += strspn(entry, ", ")); entry += bytes) {
        for (bytes = strcspn(entry, ","); entry[bytes - 1] == ' ';) bytes--;
        char *written = mn_format("%.*s", (int)bytes, entry);
        add_weights_path(spec, mn_url_is_remote(written) ? mn_copy_text(written)
                                                         : mn_path_resolve(written, solver_path));
        free(written);
    }
}

static int read_solver(struct mn_solver_spec *spec, const char *path, const char *const *overrides,
                       size_t override_count, struct mn_error *err) {
    if (mn_text_format_read_explained(path, &caffe__solver_parameter__descriptor,
                                      mn_fork_explain_field, &spec->document, err))
        return mn_file_kind_explain(path, MN_FILE_SOLVER, err);
    spec->settings = mn_document_root(spec->document);
    for (size_t i = 0; i < override_count; i++)
        MN_TRY(mn_text_format_override(spec->document, overrides[i], err));
    MN_TRY(open_train_net(spec, err));
    MN_TRY(mn_solver_check(spec->settings, err));
    for (size_t i = 0; i < spec->settings->n_weights; i++)
        find_weights(spec, spec->settings->weights[i]);
    return open_test_nets(spec, err);
}

int mn_solver_spec_read(const char *path, const char *const *overrides, size_t override_count,
                        struct mn_solver_spec **out, struct mn_error *err) {
    *out = mn_alloc(1, sizeof **out);
    int code = read_solver(*out, path, overrides, override_count, err);
    if (code != MN_OK) {
        mn_solver_spec_free(*out);
        *out = NULL;
    }
    return code;
}

void mn_solver_spec_free(struct mn_solver_spec *spec) {
    if (!spec) return;
    for (size_t i = 0; i < spec->test_net_count; i++) mn_net_spec_free(spec->test_nets[i]);
    mn_net_spec_free(spec->train_net);
    mn_document_free(spec->document);
    free(spec->test_nets);
    free(spec->weights_paths);
    free(spec);
}

const Caffe__SolverParameter *mn_solver_spec_settings(const struct mn_solver_spec *spec) {
    return spec->settings;
}

const char *mn_solver_spec_weights(const struct mn_solver_spec *spec) {
    return spec->weights_paths;
}

Caffe__SolverParameter__SolverType mn_solver_spec_method(const struct mn_solver_spec *spec) {
    return spec->settings->solver_type;
}

const struct mn_net_spec *mn_solver_spec_train_net(const struct mn_solver_spec *spec) {
    return spec->train_net;
}

size_t mn_solver_spec_test_net_count(const struct mn_solver_spec *spec) {
    return spec->test_net_count;
}

const struct mn_net_spec *mn_solver_spec_test_net(const struct mn_solver_spec *spec, size_t index) {
    return spec->test_nets[index];
}

const struct mn_net_spec *mn_solver_spec_net(const struct mn_solver_spec *spec, size_t index) {
    return index == 0 ? spec->train_net : spec->test_nets[index - 1];
}
