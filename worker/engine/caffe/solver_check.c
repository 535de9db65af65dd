#include "worker/engine/caffe/solver_check.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/schedule.h"

#define METHOD(name) CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__##name

/* Each list ends with NULL. */
static const char *const methods[] = {
    [METHOD(SGD)] = "SGD",
    [METHOD(NESTEROV)] = "Nesterov",
    [METHOD(ADAGRAD)] = "AdaGrad",
    [METHOD(RMSPROP)] = "RMSProp",
    [METHOD(ADADELTA)] = "AdaDelta",
    [METHOD(ADAM)] = "Adam",
    NULL,
};
static const char *const policies[] = {"fixed",     "step", "exp",     "inv",
                                       "multistep", "poly", "sigmoid", NULL};
static const char *const regularizations[] = {"L2", "L1", NULL};

static int choose(const Caffe__SolverParameter *solver, const char *field, const char *word,
                  const char *const *known, size_t *index, struct mn_error *err) {
    struct mn_suggestion suggestion = {.word = word ? word : ""};
    char list[128];
    size_t used = 0;
    for (*index = 0; known[*index]; ++*index) {
        if (strcmp(known[*index], suggestion.word) == 0) return MN_OK;
        mn_suggestion_offer(&suggestion, known[*index]);
        used += (size_t)snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "",
                                 known[*index]);
    }
    if (!word) return mn_solver_refuse(solver, field, err, "%s is missing: one of %s", field, list);
    if (suggestion.best)
        return mn_solver_refuse(solver, field, err, "unknown %s \"%s\"; did you mean \"%s\"?",
                                field, word, suggestion.best);
    return mn_solver_refuse(solver, field, err, "unknown %s \"%s\"; the choices are %s", field,
                            word, list);
}

static int check_ranges(const Caffe__SolverParameter *solver, struct mn_error *err) {
    const struct {
        const char *field;
        double value, least;
    } settings[] = {
        {"base_lr", solver->base_lr, 0},
        {"gamma", solver->gamma, -INFINITY},
        {"power", solver->power, -INFINITY},
        {"momentum", solver->momentum, 0},
        {"momentum2", solver->momentum2, 0},
        {"rms_decay", solver->rms_decay, 0},
        {"delta", solver->delta, 0},
        {"weight_decay", solver->weight_decay, -INFINITY},
        {"clip_gradients", solver->clip_gradients, -INFINITY},
        {"max_iter", solver->max_iter, 0},
        {"iter_size", solver->iter_size, 1},
        {"average_loss", solver->average_loss, 1},
        {"display", solver->display, 0},
        {"snapshot", solver->snapshot, 0},
        {"test_interval", solver->test_interval, 0},
    };
    for (size_t i = 0; i < MN_COUNT(settings); i++) {
        const char *field = settings[i].field;
        if (!isfinite(settings[i].value))
            return mn_solver_refuse(solver, field, err, "%s must be a finite number", field);
        if (settings[i].value < settings[i].least)
            return mn_solver_refuse(solver, field, err, "%s must be %g or more, not %g", field,
                                    settings[i].least, settings[i].value);
    }
    return MN_OK;
}

static int check_decay(const Caffe__SolverParameter *solver, const char *field, float value,
                       struct mn_error *err) {
    if (value < 1) return MN_OK;
    return mn_solver_refuse(solver, field, err, "%s must be below 1 for the %s solver, not %g",
                            field, solver->type, value);
}

static int check_method(Caffe__SolverParameter *solver, struct mn_error *err) {
    size_t method = solver->solver_type;
    bool has_type = solver->type != caffe__solver_parameter__type__default_value;
    if (has_type && solver->has_solver_type)
        return mn_solver_refuse(solver, "solver_type", err,
                                "type and the older solver_type cannot both be set");
    if (has_type) MN_TRY(choose(solver, "type", solver->type, methods, &method, err));
    solver->type = (char *)methods[method];
    solver->solver_type = (Caffe__SolverParameter__SolverType)method;

    if ((method == METHOD(ADAGRAD) || method == METHOD(RMSPROP)) && solver->momentum != 0)
        return mn_solver_refuse(solver, "momentum", err,
                                "the %s solver takes no momentum; remove it, or set it to 0",
                                solver->type);
    if (method == METHOD(RMSPROP)) MN_TRY(check_decay(solver, "rms_decay", solver->rms_decay, err));
    if (method == METHOD(ADAM)) MN_TRY(check_decay(solver, "momentum2", solver->momentum2, err));
    return check_decay(solver, "momentum", solver->momentum, err);
}

/* Whether the run lasts long enough for a gamma of 0, the default, to stop it learning. */
static bool needs_gamma(const Caffe__SolverParameter *solver) {
    return strcmp(solver->lr_policy, "exp") == 0 ||
           mn_schedule_current_step(solver, (struct mn_schedule_origin){0}, solver->max_iter) > 0;
}

static int check_schedule(const Caffe__SolverParameter *solver, struct mn_error *err) {
    size_t policy;
    if (!solver->has_base_lr) return mn_solver_refuse(solver, NULL, err, "base_lr is missing");
    if (!solver->has_max_iter)
        return mn_solver_refuse(solver, NULL, err,
                                "max_iter is missing; add it, or pass --max-iter");
    MN_TRY(choose(solver, "lr_policy", solver->lr_policy, policies, &policy, err));
    if (strcmp(solver->lr_policy, "step") == 0 && solver->stepsize < 1)
        return mn_solver_refuse(solver, solver->has_stepsize ? "stepsize" : "lr_policy", err,
                                "the step policy needs a stepsize of 1 or more");
    if (!solver->has_gamma && needs_gamma(solver))
        return mn_solver_refuse(solver, "lr_policy", err,
                                "the %s policy needs gamma; without it the rate would fall to 0",
                                solver->lr_policy);
    /* Every policy is monotonic, but for the sign of a negative gamma's powers. */
    int last = MN_MAX(solver->max_iter - 1, 0);
    float rate = mn_schedule_rate(solver, (struct mn_schedule_origin){0}, last);
    if (solver->gamma < 0 && needs_gamma(solver))
        return mn_solver_refuse(solver, "gamma", err, "a negative gamma makes the rate negative");
    if (!isfinite(rate) || rate < 0)
        return mn_solver_refuse(solver, "lr_policy", err,
                                "the %s policy gives a rate of %g at iteration %d; check gamma and "
                                "power",
                                solver->lr_policy, rate, last);
    return MN_OK;
}

int mn_solver_check(Caffe__SolverParameter *solver, struct mn_error *err) {
    size_t regularization;
    MN_TRY(check_ranges(solver, err));
    MN_TRY(check_method(solver, err));
    MN_TRY(choose(solver, "regularization_type", solver->regularization_type, regularizations,
                  &regularization, err));
    return check_schedule(solver, err);
}
