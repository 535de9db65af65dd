#include "scheduler/artifacts/artifacts.h"

#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/background.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "scheduler/artifacts/file_store.h"
#include "scheduler/artifacts/logs.h"

enum { QUEUE_BYTES = 16 << 20, IDLE_MS = 1000, COMPLAINT_MS = 60000, REPEAT_MS = 10000 };

/* A request, or else news. */
struct work_item {
    struct work_item *next;
    size_t bytes;
    uint64_t job;
    bool has_ended, has_destination;

    Mn__ArtifactRequest *request;
    uint64_t sender;

    struct mn_news news;
    Mn__JobFiles *job_files;
    char *text; /* a note, or the job's output folder */
};

struct mn_artifacts {
    struct mn_scheduler *scheduler;
    int answers_fd, epoll_fd;

    struct mn_background background;
    struct work_item *first, *last;
    size_t queued_bytes;
    struct mn_outbox answers;
    struct mn_error shortage; /* the latest that has held a job's outputs up */
    uint64_t short_job;
    int64_t shortage_until_ms;

    /* The thread's own. */
    struct mn_artifact_disk disk;
    struct mn_file_store *files;
    struct mn_logs *logs;
    int64_t complaint_ms;
};

static void free_item(struct work_item *item) {
    mn_message_free(item->request);
    mn_message_free(item->job_files);
    free(item->text);
    free(item);
}

static void respond(uint64_t to, const Mn__ArtifactRequest *request, Mn__ArtifactResponse response,
                    struct mn_outbox *outbox) {
    response.has_serial = true;
    response.serial = request->serial;
    mn_outbox_send(outbox, to, MN_ENVELOPE(ARTIFACT_RESPONSE, artifact_response, &response));
}

static int serve(struct mn_artifacts *artifacts, const struct work_item *item,
                 Mn__ArtifactResponse *response, struct mn_error *err) {
    const Mn__ArtifactRequest *request = item->request;
    switch (request->body_case) {
    case MN__ARTIFACT_REQUEST__BODY_PUT:
        return mn_file_store_put(artifacts->files, item->sender, item->job, request->put, response,
                                 err);
    case MN__ARTIFACT_REQUEST__BODY_GET:
        return mn_file_store_get(artifacts->files, item->job, request->get, response, err);
    case MN__ARTIFACT_REQUEST__BODY_LIST:
        response->output_folder = item->text;
        response->has_has_destination = response->has_destination = item->has_destination;
        return mn_file_store_list(artifacts->files, item->job, request->list, response, err);
    case MN__ARTIFACT_REQUEST__BODY_DISCARD_BEFORE:
        mn_file_store_discard_before(artifacts->files, item->job, request->discard_before, 0);
        return MN_OK;
    case MN__ARTIFACT_REQUEST__BODY_APPEND:
        return mn_logs_append(artifacts->logs, item->job, item->has_ended, request->append, err);
    case MN__ARTIFACT_REQUEST__BODY_READ_LOG:
        return mn_logs_read(artifacts->logs, item->job, item->has_ended, request->read_log,
                            response, err);
    default: return mn_fail(err, MN_EINVAL, "a request that this scheduler does not know");
    }
}

static void answer(struct mn_artifacts *artifacts, const struct work_item *item) {
    Mn__ArtifactResponse response = {MN_MESSAGE(artifact_response)};
    struct mn_error err;
    int code = serve(artifacts, item, &response, &err);
    if (code == MN_ENOMEM && item->job &&
        item->request->body_case == MN__ARTIFACT_REQUEST__BODY_PUT) {
        /* A refusal would lose the outputs. With no answer, the task's runner sends them again. */
        pthread_mutex_lock(&artifacts->background.lock);
        artifacts->shortage = err;
        artifacts->short_job = item->job;
        artifacts->shortage_until_ms = mn_now_ms() + REPEAT_MS;
        pthread_mutex_unlock(&artifacts->background.lock);
    } else if (code != MN_ETIMEOUT) {
        pthread_mutex_lock(&artifacts->background.lock);
        respond(item->sender, item->request,
                code == MN_OK
                    ? response
                    : (Mn__ArtifactResponse){MN_MESSAGE(artifact_response), .failure = err.text},
                &artifacts->answers);
        if (response.is_kept && item->job == artifacts->short_job) artifacts->shortage_until_ms = 0;
        eventfd_write(artifacts->answers_fd, 1);
        pthread_mutex_unlock(&artifacts->background.lock);
    }
    for (size_t i = 0; i < response.n_files; i++) mn_message_free(response.files[i]);
    for (size_t i = 0; i < response.n_pieces; i++) mn_message_free(response.pieces[i]);
    free(response.files);
    free(response.pieces);
    free(response.data.data);
    free(response.next_page);
}

static void write_note(struct mn_artifacts *artifacts, const struct work_item *item) {
    char *safe = mn_redact_output(item->text);
    mn_make_printable(safe);
    char *line = mn_format("%s\n", safe);
    Mn__LogPiece piece = {MN_MESSAGE(log_piece), .text = {strlen(line), (uint8_t *)line}};
    struct mn_error err;
    if (mn_logs_append(artifacts->logs, item->job, item->has_ended, &piece, &err) != MN_OK &&
        mn_now_ms() >= artifacts->complaint_ms) {
        mn_log("job %" PRIu64 " is losing lines of its log: %s", item->job, err.text);
        artifacts->complaint_ms = mn_now_ms() + COMPLAINT_MS;
    }
    free(line);
    free(safe);
}

static void act_on_news(struct mn_artifacts *artifacts, const struct work_item *item) {
    switch (item->news.kind) {
    case MN_NEWS_QUEUED: mn_file_store_hold(artifacts->files, item->job, item->job_files); break;
    case MN_NEWS_TASK_LIVES: mn_logs_await_task(artifacts->logs, item->news.task); break;
    case MN_NEWS_SUPERSEDED:
        mn_file_store_discard_before(artifacts->files, item->job, 0, item->news.task);
        break;
    case MN_NEWS_NOTE: write_note(artifacts, item); break;
    case MN_NEWS_ENDED:
        if (item->text) write_note(artifacts, item);
        mn_file_store_end_job(artifacts->files, item->job);
        mn_logs_end_job(artifacts->logs, item->job);
        break;
    case MN_NEWS_FORGOTTEN: mn_file_store_forget_job(artifacts->files, item->job); break;
    default: break;
    }
}

/* NULL at the deadline, or when the artifact store is closing and has no work left. */
static struct work_item *next_item(struct mn_artifacts *artifacts, int64_t deadline_ms,
                                   bool *is_over) {
    pthread_mutex_lock(&artifacts->background.lock);
    while (!artifacts->first && !artifacts->background.is_closing && mn_now_ms() < deadline_ms)
        mn_background_sleep(&artifacts->background, deadline_ms);
    struct work_item *item = artifacts->first;
    if (item) {
        artifacts->first = item->next;
        artifacts->queued_bytes -= item->bytes;
    }
    *is_over = !item && artifacts->background.is_closing;
    pthread_mutex_unlock(&artifacts->background.lock);
    return item;
}

static void *work(void *argument) {
    struct mn_artifacts *artifacts = argument;
    int64_t idle_ms = MN_NEVER;
    for (bool is_over = false; !is_over;) {
        int64_t files_ms = mn_file_store_tidy(artifacts->files),
                logs_ms = mn_logs_tidy(artifacts->logs);
        struct work_item *item =
            next_item(artifacts, MN_MIN(MN_MIN(files_ms, logs_ms), idle_ms), &is_over);
        if (item) {
            (item->request ? answer : act_on_news)(artifacts, item);
            free_item(item);
            idle_ms = mn_now_ms() + IDLE_MS;
        } else if (mn_now_ms() >= idle_ms) {
            malloc_trim(0); /* or the chunks of a busy spell would stay with us */
            idle_ms = MN_NEVER;
        }
    }
    return NULL;
}

/* A log is worth less than the scheduler's memory, but other news is small and must not be lost. */
static void enqueue(struct mn_artifacts *artifacts, struct work_item described) {
    struct work_item *item = mn_copy_bytes(&described, sizeof described);
    item->bytes = sizeof *item + (item->text ? strlen(item->text) : 0) +
                  (item->request ? mn__artifact_request__get_packed_size(item->request) : 0);
    size_t limit_bytes = item->request ? QUEUE_BYTES
                         : item->news.kind == MN_NEWS_NOTE || item->news.kind == MN_NEWS_TASK_LIVES
                             ? 2 * QUEUE_BYTES
                             : SIZE_MAX;
    pthread_mutex_lock(&artifacts->background.lock);
    bool has_room = artifacts->queued_bytes < limit_bytes;
    if (has_room) {
        *(artifacts->first ? &artifacts->last->next : &artifacts->first) = item;
        artifacts->last = item;
        artifacts->queued_bytes += item->bytes;
        pthread_cond_signal(&artifacts->background.wake);
    }
    pthread_mutex_unlock(&artifacts->background.lock);
    if (!has_room) free_item(item);
}

void mn_artifacts_hear(struct mn_artifacts *artifacts, const struct mn_news *news) {
    struct work_item item = {.job = news->job, .news = {.kind = news->kind, .task = news->task}};
    const Mn__JobSpec *spec =
        news->kind == MN_NEWS_QUEUED || news->kind == MN_NEWS_NOTE
            ? mn_scheduler_find_spec(artifacts->scheduler, news->job, &item.has_ended)
            : NULL;
    if (news->kind == MN_NEWS_NOTE && !spec) return;
    if (news->kind == MN_NEWS_NOTE) item.text = mn_copy_text(news->text);
    if (news->kind == MN_NEWS_ENDED && news->text) item.text = mn_format("Failed: %s", news->text);
    if (news->kind == MN_NEWS_QUEUED && spec && spec->job_files)
        item.job_files = mn_message_copy(spec->job_files);
    enqueue(artifacts, item);
}

/* Workers may do anything. A person may ship files, and read what is kept for their own jobs. */
static int admit(struct mn_artifacts *artifacts, const struct mn_event *event,
                 struct work_item *item, struct mn_error *err) {
    const Mn__ArtifactRequest *request = event->message->artifact_request;
    bool is_member = event->rights == MN_RIGHTS_MEMBER;
    if (!is_member && event->rights != MN_RIGHTS_PERSON)
        return mn_fail(err, MN_EINVAL, "a task's key gives no access to the jobs' files and logs");
    if (!is_member && mn_scheduler_is_read_only(artifacts->scheduler, event->person))
        return mn_fail(err, MN_EINVAL, MN_BEYOND_READERS_RIGHTS);
    bool is_put = request->body_case == MN__ARTIFACT_REQUEST__BODY_PUT;
    bool is_get = request->body_case == MN__ARTIFACT_REQUEST__BODY_GET;
    if (is_put && request->put->shelf == MN__SHELF__SHIPPED) return MN_OK;
    bool is_shipped = is_get && request->get->shelf == MN__SHELF__SHIPPED;
    bool only_reads = (is_get && !is_shipped) ||
                      request->body_case == MN__ARTIFACT_REQUEST__BODY_LIST ||
                      request->body_case == MN__ARTIFACT_REQUEST__BODY_READ_LOG;
    if (!is_member && !only_reads)
        return mn_fail(err, MN_EINVAL, "only a worker may do that with a job's files");
    if (is_shipped) return MN_OK;

    const Mn__JobSpec *spec =
        mn_scheduler_find_spec(artifacts->scheduler, request->job, &item->has_ended);
    if (!spec) return mn_scheduler_explain_absence(artifacts->scheduler, request->job, err);
    if (!is_member && strcmp(spec->user, event->person) != 0)
        return mn_fail(err, MN_EINVAL,
                       "job %" PRIu64 " belongs to %s; only they and the operator can read its "
                       "log and outputs",
                       request->job, spec->user);
    item->has_destination = spec->job_files && spec->job_files->output;
    if (spec->job_files) item->text = mn_copy_text(spec->job_files->output_folder);
    return MN_OK;
}

bool mn_artifacts_take(struct mn_artifacts *artifacts, const struct mn_event *event,
                       struct mn_outbox *outbox) {
    if (!event->message || event->message->body_case != MN__ENVELOPE__BODY_ARTIFACT_REQUEST)
        return false;
    const Mn__ArtifactRequest *request = event->message->artifact_request;
    struct work_item item = {.job = request->job, .sender = event->from};
    struct mn_error err;
    if (admit(artifacts, event, &item, &err) == MN_OK) {
        item.request = mn_message_copy(request);
        enqueue(artifacts, item);
    } else {
        respond(event->from, request,
                (Mn__ArtifactResponse){MN_MESSAGE(artifact_response), .failure = err.text}, outbox);
    }
    return true;
}

int mn_artifacts_check(struct mn_artifacts *artifacts, uint64_t *job, struct mn_error *err) {
    MN_TRY(mn_artifacts_check_room(&artifacts->disk, 0, err));
    pthread_mutex_lock(&artifacts->background.lock);
    bool is_short = mn_now_ms() < artifacts->shortage_until_ms;
    if (is_short) *err = artifacts->shortage, *job = artifacts->short_job;
    pthread_mutex_unlock(&artifacts->background.lock);
    return is_short ? err->code : MN_OK;
}

int mn_artifacts_descriptor(const struct mn_artifacts *artifacts) {
    return artifacts->epoll_fd;
}

void mn_artifacts_collect(struct mn_artifacts *artifacts, struct mn_outbox *outbox) {
    pthread_mutex_lock(&artifacts->background.lock);
    eventfd_read(artifacts->answers_fd, &(eventfd_t){0});
    for (size_t i = 0; i < artifacts->answers.packet_count; i++)
        mn_outbox_add(outbox, &artifacts->answers.packets[i]);
    artifacts->answers.packet_count = 0;
    pthread_mutex_unlock(&artifacts->background.lock);
}

/* Returns whether the job is known. */
static bool repeat_news(struct mn_artifacts *artifacts, uint64_t job) {
    bool has_ended = false;
    bool is_known = mn_scheduler_find_spec(artifacts->scheduler, job, &has_ended) != NULL;
    if (!is_known || !has_ended)
        mn_artifacts_hear(
            artifacts,
            &(struct mn_news){is_known ? MN_NEWS_QUEUED : MN_NEWS_FORGOTTEN, .job = job});
    return is_known;
}

/* The last scheduler may have died with news in its queue. */
static void catch_up(struct mn_artifacts *artifacts) {
    DIR *listing = opendir(mn_path("%s/jobs", artifacts->disk.folder).text);
    int64_t job, latest = 0;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (!mn_parse_integer(entry->d_name, &job) || job < 1) continue;
        repeat_news(artifacts, (uint64_t)job);
        latest = MN_MAX(latest, job);
    }
    while (repeat_news(artifacts, (uint64_t)latest + 1)) latest++;
    if (listing) closedir(listing);
}

static void free_artifact(struct mn_artifacts *artifacts) {
    mn_file_store_free(artifacts->files);
    mn_logs_free(artifacts->logs);
    mn_outbox_release(&artifacts->answers);
    if (artifacts->answers_fd >= 0) close(artifacts->answers_fd);
    if (artifacts->epoll_fd >= 0) close(artifacts->epoll_fd);
    free(artifacts->disk.folder);
    free(artifacts);
}

int mn_artifacts_open(const struct mn_artifacts_config *config, struct mn_scheduler *scheduler,
                      struct mn_artifacts **out, struct mn_error *err) {
    struct mn_artifacts *artifacts = mn_alloc(1, sizeof *artifacts);
    *artifacts = (struct mn_artifacts){
        scheduler, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), epoll_create1(EPOLL_CLOEXEC),
        .disk = {mn_format("%s/vault", config->state_folder), config->is_durable}};
    /* Otherwise the disk's room could not be asked for. */
    mn_artifacts_make_way(&artifacts->disk, mn_path("%s/jobs", artifacts->disk.folder).text);
    artifacts->files = mn_file_store_new(&artifacts->disk);
    artifacts->logs = mn_logs_new(
        &artifacts->disk, config->log_limit_bytes ? config->log_limit_bytes : MN_LOG_LIMIT_BYTES);
    struct epoll_event readable = {.events = EPOLLIN};
    if (epoll_ctl(artifacts->epoll_fd, EPOLL_CTL_ADD, artifacts->answers_fd, &readable) != 0 ||
        epoll_ctl(artifacts->epoll_fd, EPOLL_CTL_ADD, config->also_fd, &readable) != 0 ||
        !mn_background_start(&artifacts->background, work, artifacts)) {
        free_artifact(artifacts);
        return mn_fail(err, MN_EIO, "cannot start the thread that keeps the jobs' files");
    }
    catch_up(artifacts);
    *out = artifacts;
    return MN_OK;
}

void mn_artifacts_close(struct mn_artifacts *artifacts) {
    if (!artifacts) return;
    mn_background_stop(&artifacts->background);
    free_artifact(artifacts);
}
