/* The reader of monsoon.h: a blocking shell around a locator, a read set and change streams. It has
 * no thread, so nothing happens between calls.
 *
 * A call is answered from one generation, and counts only if the locator is still sure of that
 * generation once all the answers are in. Otherwise it begins again. */
#include <inttypes.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/reader/change_stream.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/entries.h"
#include "lib/model/table_names.h"
#include "lib/transport/channel.h"

enum {
    QUIET_MS = 100, /* after which the scheduler is asked whether a server has been replaced */
    SLICE_MS = 5,   /* of a wait for servers, while the scheduler's answer is awaited too */
    SILENT_US = 1000000,
};

/* A call that has yet to succeed or fail. */
struct call {
    enum call_kind { NO_CALL, MODEL, ROWS, TENSOR, CHANGES } kind;
    char *name, *cursor;
    const uint64_t *ids;
    size_t count, size; /* the size is a table's width, or a tensor's bytes */
    void *out;

    uint32_t table;
    uint64_t generation; /* that its Reads are of; 0 until it has some */
    uint64_t store;      /* the view's, at that time */
    int64_t confirm_us;  /* it needs the answer to a query from then or later */
};

struct monsoon_reader {
    struct mn_error error;
    struct mn_cluster cluster;
    struct mn_channel *scheduler; /* NULL if opening failed */
    struct mn_channel *servers;   /* with the keys of `grant`; NULL until there are some */
    uint64_t grant;
    struct mn_outbox outbox;
    struct mn_locator locator;
    struct mn_read_set reads;
    struct call call;
    bool is_broken; /* memory ran out in the middle of a change */

    /* Once the model is known. */
    struct mn_placed_entry *entries;
    size_t entry_count;
    struct monsoon_entry *descriptions; /* the tensors', then the tables' */
    uint64_t *widths;
    struct mn_change_stream **streams; /* NULL for a table whose changes were never asked for */
};

/* Planning and finishing a call */

static void describe_model(struct monsoon_reader *reader) {
    const Mn__Model *model = reader->locator.layout->model;
    reader->entries = mn_layout_entries(reader->locator.layout, &reader->entry_count);
    reader->descriptions =
        mn_alloc(reader->entry_count + model->n_tables, sizeof *reader->descriptions);
    reader->widths = mn_alloc(model->n_tables, sizeof *reader->widths);
    reader->streams = mn_alloc(model->n_tables, sizeof *reader->streams);
    for (size_t i = 0; i < reader->entry_count; i++) {
        const Mn__Entry *entry = &reader->entries[i].entry;
        reader->descriptions[i] =
            (struct monsoon_entry){entry->name, entry->type, entry->shape, entry->n_shape};
    }
    for (size_t i = 0; i < model->n_tables; i++) {
        reader->widths[i] = model->tables[i]->width;
        reader->descriptions[reader->entry_count + i] =
            (struct monsoon_entry){model->tables[i]->name, "F32", &reader->widths[i], 1};
    }
}

static int explain_missing_tensor(const struct monsoon_reader *reader, const char *name,
                                  struct mn_error *err) {
    uint64_t job = reader->locator.job;
    if (mn_model_find_table(reader->locator.layout->model, name, &(uint32_t){0}))
        return mn_fail(err, MN_EINVAL, "\"%.200s\" is a table of job %" PRIu64 ": read its rows",
                       name, job);
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < reader->entry_count; i++)
        mn_suggestion_offer(&suggestion, reader->entries[i].entry.name);
    if (reader->entry_count == 0)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no tensor \"%.200s\", nor any other",
                       job, name);
    return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no tensor \"%.200s\"; %s \"%.200s\"", job,
                   name, suggestion.best ? "the nearest is" : "its first is",
                   suggestion.best ? suggestion.best : reader->entries->entry.name);
}

static int plan_tensor(struct monsoon_reader *reader, struct mn_error *err) {
    const struct call *call = &reader->call;
    const struct mn_placed_entry *found = NULL;
    for (size_t i = 0; i < reader->entry_count; i++) {
        if (strcmp(reader->entries[i].entry.name, call->name) != 0) continue;
        if (found)
            return mn_fail(err, MN_EINVAL,
                           "job %" PRIu64 " has several tensors named \"%.200s\"; `monsoon export` "
                           "writes them all",
                           reader->locator.job, call->name);
        found = &reader->entries[i];
    }
    if (!found) return explain_missing_tensor(reader, call->name, err);
    if (mn_entry_bytes(&found->entry) != call->size)
        return mn_fail(err, MN_EINVAL, "tensor \"%.200s\" has %" PRIu64 " bytes, not %zu",
                       call->name, mn_entry_bytes(&found->entry), call->size);
    mn_read_set_add_range(&reader->reads, &reader->locator, found->start, call->size, call->out);
    return MN_OK;
}

static int find_table(struct monsoon_reader *reader, struct mn_error *err) {
    struct call *call = &reader->call;
    MN_TRY(mn_model_need_table(reader->locator.layout->model, reader->locator.job, call->name,
                               &call->table, err));
    if (call->kind == ROWS && reader->widths[call->table] != call->size)
        return mn_fail(err, MN_EINVAL, "table \"%.200s\" has rows of %" PRIu64 " values, not %zu",
                       call->name, reader->widths[call->table], call->size);
    return MN_OK;
}

static int plan_changes(struct monsoon_reader *reader, bool is_first, struct mn_error *err) {
    struct mn_change_stream **stream = &reader->streams[reader->call.table];
    if (!*stream)
        *stream = mn_change_stream_new(&reader->locator, reader->call.table,
                                       reader->cluster.scheduler.public_key,
                                       mn_channel_id(reader->scheduler));
    if (is_first) MN_TRY(mn_change_stream_seek(*stream, reader->call.cursor, err));
    mn_change_stream_plan(*stream, &reader->reads);
    return MN_OK;
}

static int plan(struct monsoon_reader *reader, struct mn_error *err) {
    struct call *call = &reader->call;
    bool is_first = call->generation == 0;
    if (!reader->descriptions) describe_model(reader);
    mn_read_set_clear(&reader->reads);
    call->generation = reader->locator.map->generation;
    call->store = reader->locator.view->store;
    if (call->kind == MODEL) return MN_OK;
    call->confirm_us = 0;
    if (call->kind == TENSOR) return plan_tensor(reader, err);
    MN_TRY(find_table(reader, err));
    if (call->kind == CHANGES) return plan_changes(reader, is_first, err);
    return mn_read_set_add_rows(&reader->reads, &reader->locator, call->table, call->ids,
                                call->count, call->out, err);
}

static void ask_to_confirm(struct monsoon_reader *reader, int64_t now_us) {
    mn_locator_doubt(&reader->locator, now_us);
    reader->call.confirm_us = reader->locator.doubted_us;
}

/* For a call that has all its answers. One that is not over has more to wait for. */
static int finish(struct monsoon_reader *reader, int64_t now_us, bool *is_over,
                  struct mn_error *err) {
    struct call *call = &reader->call;
    const Mn__ModelView *view = reader->locator.view;
    if (call->kind == CHANGES) {
        MN_TRY(mn_change_stream_take(reader->streams[call->table], &reader->reads, call->out,
                                     is_over, err));
        return *is_over ? MN_OK : plan(reader, err);
    }
    /* Where tasks store the model, a tensor is whole if no store began from before we read it until
     * after. */
    if (call->kind == TENSOR && view->has_store && !call->confirm_us)
        ask_to_confirm(reader, now_us);
    if (reader->locator.answered_us < call->confirm_us) return MN_OK;
    if (call->kind == TENSOR && view->store != call->store) return plan(reader, err);
    if (call->kind == MODEL)
        *(struct monsoon_model *)call->out =
            (struct monsoon_model){reader->descriptions,
                                   reader->entry_count,
                                   reader->descriptions + reader->entry_count,
                                   reader->locator.layout->model->n_tables,
                                   view->iteration,
                                   .has_ended = view->has_final_stamp};
    *is_over = true;
    return MN_OK;
}

/* Sending and receiving */

static int copy_key(const char *text, char key[41], struct mn_error *err) {
    if (!mn_is_key(text)) return mn_fail(err, MN_ECLUSTER, "the scheduler has sent a broken key");
    memcpy(key, text, 41);
    return MN_OK;
}

static int use_grant(struct monsoon_reader *reader, struct mn_error *err) {
    const Mn__GrantKeys *keys = reader->locator.keys;
    if (reader->servers && reader->grant == keys->number) return MN_OK;
    struct mn_cluster granted = {.rights = MN_RIGHTS_TASK, .job = keys->number};
    MN_TRY(copy_key(keys->public_key, granted.own.public_key, err));
    MN_TRY(copy_key(keys->secret_key, granted.own.secret_key, err));
    MN_TRY(copy_key(keys->server_public_key, granted.member.public_key, err));
    if (*keys->tensor_token) MN_TRY(copy_key(keys->tensor_token, granted.tensor_token, err));
    mn_channel_free(reader->servers);
    reader->servers = NULL;
    reader->grant = keys->number;
    return mn_channel_new(&granted, &reader->servers, err);
}

static int hear_scheduler(struct monsoon_reader *reader, int64_t until_ms, struct mn_error *err) {
    for (struct mn_event event;; until_ms = 0) {
        mn_channel_receive(reader->scheduler, until_ms, -1, &event);
        if (!event.message) return MN_OK;
        MN_TRY(mn_locator_hear(&reader->locator, event.message, err));
    }
}

static int hear_servers(struct monsoon_reader *reader, int64_t now_us, int64_t until_ms,
                        struct mn_error *err) {
    struct mn_read_set *reads = &reader->reads;
    struct mn_locator *locator = &reader->locator;
    int64_t now_ms = now_us / 1000;
    MN_TRY(use_grant(reader, err));
    int64_t resend_ms = mn_read_set_flush(reads, locator, now_ms, &reader->outbox);
    mn_channel_send(reader->servers, &reader->outbox, false);
    bool is_quiet = now_ms >= reads->quiet_since_ms + QUIET_MS;
    if (is_quiet && now_ms > locator->doubted_us / 1000 + QUIET_MS)
        mn_locator_doubt(locator, now_us);
    bool is_scheduler_due =
        mn_locator_awaits_answer(locator) || locator->asked_us < locator->doubted_us;
    until_ms = MN_MIN(until_ms, now_ms + (is_scheduler_due ? SLICE_MS : QUIET_MS));
    struct mn_event event;
    mn_channel_receive(reader->servers, MN_MIN(until_ms, resend_ms), -1, &event);
    return event.message ? mn_read_set_hear(reads, &event, err) : MN_OK;
}

static bool can_read(const struct monsoon_reader *reader, int64_t now_us) {
    const Mn__ModelView *view = reader->locator.view;
    return view && mn_locator_is_sure(&reader->locator, now_us) &&
           (reader->call.kind != TENSOR || !view->has_store || view->store != 0);
}

static int time_out(const struct monsoon_reader *reader, int64_t now_us, struct mn_error *err) {
    const struct mn_locator *locator = &reader->locator;
    const char *hindrance = locator->view ? locator->view->hindrance : NULL;
    if (can_read(reader, now_us) && reader->call.generation == locator->map->generation &&
        !mn_read_set_is_done(&reader->reads))
        return mn_fail(err, MN_ETIMEOUT,
                       "no answer from the server at %s; it is down, overloaded or out of reach",
                       locator->map->servers[mn_read_set_awaited_server(&reader->reads)]->address);
    if (mn_locator_is_sure(locator, now_us) && !can_read(reader, now_us))
        hindrance = "a task is storing its weights";
    if (hindrance && now_us < locator->answered_us + SILENT_US)
        return mn_fail(err, MN_ETIMEOUT, "job %" PRIu64 " cannot be read yet: %s", locator->job,
                       hindrance);
    return mn_fail(
        err, MN_ETIMEOUT, "no answer from the scheduler at %s; it is down, out of reach, or has %s",
        mn_address_text(&reader->cluster.scheduler_address).text,
        reader->cluster.rights == MN_RIGHTS_PERSON ? "revoked this credential"
                                                   : "other keys than this cluster file");
}

static int drive(struct monsoon_reader *reader, int timeout_ms, struct mn_error *err) {
    struct mn_locator *locator = &reader->locator;
    int64_t deadline_ms = timeout_ms < 0 ? MN_NEVER : mn_now_ms() + timeout_ms;
    for (bool has_waited = false;; has_waited = true) {
        if (mn_locator_awaits_answer(locator)) MN_TRY(hear_scheduler(reader, 0, err));
        int64_t now_us = mn_now_us();
        bool reads = can_read(reader, now_us), is_over = false;
        if (reads && reader->call.generation != locator->map->generation) MN_TRY(plan(reader, err));
        if (reads && mn_read_set_is_done(&reader->reads))
            MN_TRY(finish(reader, now_us, &is_over, err));
        if (is_over) return MN_OK;
        if (has_waited && now_us / 1000 >= deadline_ms) return time_out(reader, now_us, err);

        int64_t ask_us = mn_locator_flush(locator, now_us, &reader->outbox);
        if (reader->outbox.packet_count) mn_channel_send(reader->scheduler, &reader->outbox, false);
        int64_t until_ms = MN_MIN(deadline_ms, ask_us / 1000 + 1);
        MN_TRY(reads && !mn_read_set_is_done(&reader->reads)
                   ? hear_servers(reader, now_us, until_ms, err)
                   : hear_scheduler(reader, until_ms, err));
    }
}

/* The calls of monsoon.h */

static void end_call(struct monsoon_reader *reader) {
    mn_read_set_clear(&reader->reads);
    free(reader->call.name);
    free(reader->call.cursor);
    reader->call = (struct call){0};
}

/* With `call`, whose strings are borrowed, begins that one. With NULL, goes on with the last. */
static int begin_and_drive(struct monsoon_reader *reader, const struct call *call, int timeout_ms) {
    if (call) {
        end_call(reader);
        reader->call = *call;
        reader->call.name = mn_copy_text(call->name);
        reader->call.cursor = mn_copy_text(call->cursor);
        mn_locator_wake(&reader->locator, mn_now_us());
        if (call->kind == MODEL) ask_to_confirm(reader, mn_now_us());
    }
    if (reader->call.kind == NO_CALL)
        return mn_fail(&reader->error, MN_EINVAL, "no call has timed out, so none can go on");
    int code = drive(reader, timeout_ms, &reader->error);
    if (code != MN_ETIMEOUT) end_call(reader);
    return code;
}

static int run(struct monsoon_reader *reader, const struct call *call, int timeout_ms) {
    if (!reader) return MN_EINVAL;
    if (!reader->scheduler || reader->is_broken) return reader->error.code;
    if (call && ((call->kind != MODEL && !call->name) || (call->count && !call->ids) ||
                 (!call->out && (call->kind == ROWS ? call->count : call->size)))) {
        end_call(reader);
        return mn_fail(&reader->error, MN_EINVAL, "a name or an array is NULL");
    }
    jmp_buf trap;
    jmp_buf *outer = mn_set_memory_trap(&trap);
    if (setjmp(trap)) {
        mn_set_memory_trap(outer);
        reader->is_broken = true;
        return mn_fail(&reader->error, MN_ENOMEM, "the reader has run out of memory");
    }
    int code = begin_and_drive(reader, call, timeout_ms);
    mn_set_memory_trap(outer);
    return code;
}

static int connect_reader(struct monsoon_reader *reader, const char *cluster_file,
                          struct mn_error *err) {
    char *path;
    if (mn_cluster_locate(cluster_file, &path, err) != MN_OK) return err->code = MN_EINVAL;
    int code = mn_cluster_read(path, &reader->cluster, err);
    free(path);
    MN_TRY(code);
    return mn_channel_new(&reader->cluster, &reader->scheduler, err);
}

int monsoon_reader_open(const char *cluster_file, uint64_t job, struct monsoon_reader **out) {
    if (!out) return MN_EINVAL;
    struct monsoon_reader *reader = *out = calloc(1, sizeof *reader);
    if (!reader) return MN_ENOMEM;
    reader->locator.job = job;
    jmp_buf trap;
    jmp_buf *outer = mn_set_memory_trap(&trap);
    if (setjmp(trap)) {
        mn_set_memory_trap(outer);
        return mn_fail(&(*out)->error, MN_ENOMEM, "the reader has run out of memory");
    }
    int code = connect_reader(reader, cluster_file, &reader->error);
    mn_set_memory_trap(outer);
    return code;
}

void monsoon_reader_close(struct monsoon_reader *reader) {
    if (!reader) return;
    /* What was half changed cannot be trusted even to be freed. */
    if (!reader->is_broken) {
        end_call(reader);
        for (size_t i = 0; reader->streams && i < reader->locator.layout->model->n_tables; i++)
            mn_change_stream_free(reader->streams[i]);
        mn_channel_free(reader->servers);
        mn_channel_free(reader->scheduler);
        mn_outbox_release(&reader->outbox);
        mn_locator_release(&reader->locator);
    }
    free(reader->streams);
    free(reader->widths);
    free(reader->descriptions);
    free(reader->entries);
    free(reader);
}

const char *monsoon_reader_error(const struct monsoon_reader *reader) {
    return reader ? reader->error.text : "there is no reader, or no memory for one";
}

int monsoon_reader_model(struct monsoon_reader *reader, struct monsoon_model *model,
                         int timeout_ms) {
    return run(reader, &(struct call){MODEL, .size = sizeof *model, .out = model}, timeout_ms);
}

int monsoon_reader_rows(struct monsoon_reader *reader, const char *table, const uint64_t *ids,
                        size_t count, float *values, size_t width, int timeout_ms) {
    struct call call = {ROWS, (char *)table, .ids = ids, .count = count, .size = width};
    call.out = values;
    return run(reader, &call, timeout_ms);
}

int monsoon_reader_tensor(struct monsoon_reader *reader, const char *name, void *values,
                          size_t bytes, int timeout_ms) {
    return run(reader, &(struct call){TENSOR, (char *)name, .size = bytes, .out = values},
               timeout_ms);
}

int monsoon_reader_changes(struct monsoon_reader *reader, const char *table, const char *cursor,
                           struct monsoon_changes *page, int timeout_ms) {
    struct call call = {CHANGES, (char *)table, (char *)cursor, .size = sizeof *page, .out = page};
    return run(reader, &call, timeout_ms);
}

int monsoon_reader_wait(struct monsoon_reader *reader, int timeout_ms) {
    return run(reader, NULL, timeout_ms);
}
