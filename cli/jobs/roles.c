#include "cli/jobs/roles.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"

static Mn__Role *find(struct mn_roles *roles, const char *name) {
    for (size_t i = 0; i < roles->framework->role_count; i++)
        if (strcmp(roles->roles[i].name, name) == 0) return &roles->roles[i];
    return NULL;
}

int mn_roles_start(struct mn_roles *roles, const char *framework, Mn__Resources worker,
                   const Mn__JobSpec *earlier, struct mn_error *err) {
    if (mn_framework_find(framework, &roles->framework, err) != MN_OK) return err->code = MN_EUSAGE;
    for (size_t i = 0; i < roles->framework->role_count; i++) {
        const struct mn_framework_role *role = &roles->framework->roles[i];
        roles->needs[i] = role->is_service ? mn_resources(0, 0, 0) : worker;
        roles->roles[i] = (Mn__Role){MN_MESSAGE(role),       .name = (char *)role->name,
                                     .count = role->least,   .needs = &roles->needs[i],
                                     .has_is_service = true, .is_service = role->is_service};
    }
    if (!earlier || !earlier->framework || strcmp(earlier->framework, roles->framework->name) != 0)
        return MN_OK;
    for (size_t i = 0; i < earlier->n_roles; i++) {
        Mn__Role *role = find(roles, earlier->roles[i]->name);
        if (role) role->count = earlier->roles[i]->count;
        if (role && earlier->roles[i]->needs) *role->needs = *earlier->roles[i]->needs;
    }
    return MN_OK;
}

static int fail_unknown(const struct mn_framework *framework, const char *name,
                        struct mn_error *err) {
    char known[128] = "";
    for (size_t i = 0, used = 0; i < framework->role_count; i++)
        used +=
            (size_t)snprintf(known + used, sizeof known - used, ", %s", framework->roles[i].name);
    return mn_fail(err, MN_EUSAGE, "--role %s: beside its --workers, %s has %s", name,
                   framework->name, *known ? known + 2 : "no roles");
}

static bool set_need(Mn__Resources *needs, char *text) {
    const char *name = strsep(&text, "=");
    int64_t number;
    size_t bytes;
    if (text && strcmp(name, "memory") == 0 && mn_parse_size(text, &bytes)) {
        needs->memory_bytes = bytes;
        return true;
    }
    uint32_t *field = strcmp(name, "gpus") == 0    ? &needs->gpus
                      : strcmp(name, "cores") == 0 ? &needs->cores
                                                   : NULL;
    if (!text || !field || !mn_parse_integer(text, &number) || number < 0 || number > INT32_MAX)
        return false;
    *field = (uint32_t)number;
    return true;
}

static int set(struct mn_roles *roles, const char *text, char *rest, struct mn_error *err) {
    char *count_text = strsep(&rest, ",");
    const char *name = strsep(&count_text, "=");
    Mn__Role *role = find(roles, name);
    if (!role) return fail_unknown(roles->framework, name, err);
    int64_t count = 0;
    bool is_sound = count_text && mn_parse_integer(count_text, &count);
    while (is_sound && rest) is_sound = set_need(role->needs, strsep(&rest, ","));
    if (!is_sound)
        return mn_fail(err, MN_EUSAGE,
                       "--role takes NAME=COUNT[,gpus=G][,cores=C][,memory=SIZE], not \"%s\"",
                       text);
    const struct mn_framework_role *limits = &roles->framework->roles[role - roles->roles];
    if (count < limits->least || count > limits->most)
        return mn_fail(err, MN_EUSAGE, "--role %s takes a count from %" PRIu32 " to %" PRIu32, name,
                       limits->least, limits->most);
    role->count = (uint32_t)count;
    return MN_OK;
}

static void fill(struct mn_roles *roles, Mn__JobSpec *spec) {
    spec->framework = (char *)roles->framework->name;
    spec->roles = roles->listed;
    spec->n_roles = 0;
    for (size_t i = 0; i < roles->framework->role_count; i++)
        if (roles->roles[i].count) roles->listed[spec->n_roles++] = &roles->roles[i];
    /* Under TensorFlow's ParameterServerStrategy the chief drives, and the workers never exit. */
    const Mn__Role *chief = find(roles, "chief"), *servers = find(roles, "ps");
    spec->has_are_workers_services = true;
    spec->are_workers_services = chief && servers && chief->count && servers->count;
}

int mn_roles_finish(struct mn_roles *roles, int64_t *servers, const struct mn_words *texts,
                    Mn__JobSpec *spec, struct mn_error *err) {
    Mn__Role *own = find(roles, "ps") ? find(roles, "ps") : find(roles, "server");
    if (own && *servers) own->count = (uint32_t)*servers;
    if (own) *servers = 0;
    for (size_t i = 0; i < texts->count; i++) {
        char *scratch = mn_copy_text(texts->items[i]);
        int code = set(roles, texts->items[i], scratch, err);
        free(scratch);
        MN_TRY(code);
    }
    fill(roles, spec);
    return MN_OK;
}
