#include "scheduler/cluster/registry.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/transport/cluster_file.h"

enum { MAX_PEOPLE = 10000, MAX_QUEUES = 100, MAX_SHARE = 1000000, NAME_LENGTH = 64 };

static void free_queue(struct mn_queue *queue) {
    free(queue->name);
    free(queue);
}

void mn_registry_release(struct mn_registry *registry) {
    for (size_t i = 0; i < registry->person_count; i++) mn_message_free(registry->people[i]);
    for (size_t i = 0; i < registry->queue_count; i++) free_queue(registry->queues[i]);
    free(registry->people);
    free(registry->queues);
}

static void configure(struct mn_registry *registry, const Mn__Queue *setting) {
    struct mn_queue *queue = mn_registry_queue(registry, setting->name);
    queue->is_configured = setting->share > 0;
    queue->share = MN_MAX(setting->share, 1);
}

void mn_registry_load(struct mn_registry *registry, const Mn__Registry *record) {
    for (size_t i = 0; i < record->n_people; i++)
        MN_APPEND(registry->people, registry->person_count, mn_message_copy(record->people[i]));
    for (size_t i = 0; i < record->n_queues; i++) configure(registry, record->queues[i]);
}

uint8_t *mn_registry_take_record(struct mn_registry *registry, size_t *bytes) {
    if (!registry->is_dirty) return NULL;
    registry->is_dirty = false;
    Mn__Registry record = {MN_MESSAGE(registry), .n_people = registry->person_count,
                           .people = registry->people, .n_queues = 0, .queues = NULL};
    Mn__Queue *queues = mn_alloc(registry->queue_count, sizeof *queues);
    for (size_t i = 0; i < registry->queue_count; i++) {
        const struct mn_queue *queue = registry->queues[i];
        queues[i] = (Mn__Queue){MN_MESSAGE(queue), .name = queue->name, .share = queue->share};
        if (queue->is_configured) MN_APPEND(record.queues, record.n_queues, &queues[i]);
    }
    uint8_t *packed = mn_message_pack(&record, bytes);
    free(record.queues);
    free(queues);
    return packed;
}

static int check_name(const char *what, const char *name, struct mn_error *err) {
    bool is_plain = *name && *name != '-' && strlen(name) <= NAME_LENGTH;
    for (const char *c = name; *c; c++)
        is_plain &= isalnum((unsigned char)*c) || strchr("._-@", *c);
    if (is_plain) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "\"%.100s\" cannot name a %s: use up to %d of A-Z, a-z, 0-9 and ._-@", name,
                   what, NAME_LENGTH);
}

static Mn__Person *find_person(const struct mn_registry *registry, const char *name) {
    for (size_t i = 0; i < registry->person_count; i++)
        if (strcmp(registry->people[i]->name, name) == 0) return registry->people[i];
    return NULL;
}

const Mn__Person *mn_registry_person(const struct mn_registry *registry, const char *name) {
    return find_person(registry, name);
}

const char *mn_registry_key_holder(const struct mn_registry *registry, const char *public_key) {
    for (size_t i = 0; i < registry->person_count; i++) {
        const Mn__Person *person = registry->people[i];
        if (person->public_key && strcmp(person->public_key, public_key) == 0) return person->name;
    }
    return NULL;
}

int mn_registry_admit(struct mn_registry *registry, const Mn__Person *person, uint64_t time_ms,
                      struct mn_error *err) {
    MN_TRY(check_name("person", person->name, err));
    if (person->reads) MN_TRY(check_name("user", person->reads, err));
    if (!mn_is_key(person->public_key)) return mn_fail(err, MN_EINVAL, "that is not a public key");
    const char *holder = mn_registry_key_holder(registry, person->public_key);
    if (holder && strcmp(holder, person->name) == 0) return MN_OK;
    if (holder) return mn_fail(err, MN_EINVAL, "%s holds that key already", holder);
    Mn__Person *known = find_person(registry, person->name);
    if (known && known->public_key)
        return mn_fail(err, MN_EINVAL, "%s has a credential already; revoke it first", known->name);
    if (!known && registry->person_count >= MAX_PEOPLE)
        return mn_fail(err, MN_EINVAL, "a cluster has %d people at most", MAX_PEOPLE);
    if (!known) {
        known = mn_message_copy(&(Mn__Person){MN_MESSAGE(person), .name = person->name});
        MN_APPEND(registry->people, registry->person_count, known);
    }
    known->public_key = mn_copy_text(person->public_key);
    known->has_is_read_only = known->is_read_only = person->is_read_only;
    mn_replace_text(&known->reads, mn_copy_text(person->reads));
    known->issued_ms = time_ms;
    known->has_revoked_ms = false;
    known->revoked_ms = 0;
    known->has_issued_ms = registry->is_dirty = true;
    return MN_OK;
}

int mn_registry_revoke(struct mn_registry *registry, const char *name, uint64_t time_ms,
                       struct mn_error *err) {
    Mn__Person *person = find_person(registry, name);
    if (!person)
        return mn_fail(err, MN_EINVAL, "\"%.100s\" has no credential; see `monsoon credentials`",
                       name);
    if (!person->public_key) return MN_OK;
    mn_replace_text(&person->public_key, NULL);
    person->revoked_ms = time_ms;
    person->has_revoked_ms = registry->is_dirty = true;
    return MN_OK;
}

static struct mn_queue *find_queue(const struct mn_registry *registry, const char *name) {
    for (size_t i = 0; i < registry->queue_count; i++)
        if (strcmp(registry->queues[i]->name, name) == 0) return registry->queues[i];
    return NULL;
}

struct mn_queue *mn_registry_queue(struct mn_registry *registry, const char *name) {
    if (!name) name = MN_DEFAULT_QUEUE;
    struct mn_queue *queue = find_queue(registry, name);
    if (queue) return queue;
    queue = mn_alloc(1, sizeof *queue);
    *queue = (struct mn_queue){mn_copy_text(name), .share = 1};
    return MN_APPEND(registry->queues, registry->queue_count, queue);
}

void mn_registry_drop_idle_queues(struct mn_registry *registry) {
    size_t kept = 0;
    for (size_t i = 0; i < registry->queue_count; i++) {
        struct mn_queue *queue = registry->queues[i];
        if (queue->is_configured || queue->job_count || strcmp(queue->name, MN_DEFAULT_QUEUE) == 0)
            registry->queues[kept++] = queue;
        else
            free_queue(queue);
    }
    registry->queue_count = kept;
}

static int check_new_queue(const struct mn_registry *registry, const char *name,
                           struct mn_error *err) {
    MN_TRY(check_name("queue", name, err));
    if (find_queue(registry, name) || registry->queue_count < MAX_QUEUES) return MN_OK;
    return mn_fail(err, MN_EINVAL, "a cluster has %d queues at most", MAX_QUEUES);
}

int mn_registry_set_queue(struct mn_registry *registry, const Mn__Queue *setting,
                          struct mn_error *err) {
    MN_TRY(check_new_queue(registry, setting->name, err));
    if (setting->share > MAX_SHARE)
        return mn_fail(err, MN_EINVAL, "a share is %d at most", MAX_SHARE);
    configure(registry, setting);
    mn_registry_drop_idle_queues(registry);
    registry->is_dirty = true;
    return MN_OK;
}

int mn_registry_check_queue(const struct mn_registry *registry, const char *name,
                            struct mn_error *err) {
    if (!name || strcmp(name, MN_DEFAULT_QUEUE) == 0) return MN_OK;
    char known[600] = MN_DEFAULT_QUEUE;
    bool is_closed = false;
    for (size_t i = 0; i < registry->queue_count; i++) {
        const struct mn_queue *queue = registry->queues[i];
        if (!queue->is_configured) continue;
        if (strcmp(queue->name, name) == 0) return MN_OK;
        is_closed = true;
        size_t used = strlen(known);
        if (strcmp(queue->name, MN_DEFAULT_QUEUE) != 0)
            snprintf(known + used, sizeof known - used, ", %s", queue->name);
    }
    if (!is_closed) return check_new_queue(registry, name, err);
    return mn_fail(err, MN_EINVAL, "there is no queue \"%.100s\"; this cluster has %s", name,
                   known);
}
