#include "scheduler/web/metrics.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/control.h"
#include "lib/control/job_json.h"
#include "lib/control/node_json.h"

/* The format wants each family's samples together, and they are met node by node and job by job. */
struct family {
    const char *name, *help;
    FILE *stream;
    char *samples;
    size_t bytes;
};

struct sheet {
    mn_metrics_asker *ask;
    void *context;
    struct mn_chart_store *charts;
    struct family **families;
    size_t count;
    uint64_t *placed_jobs; /* which may have tables */
    size_t placed_count;
};

/* `name="value"`, after other labels or "". Free it. */
static char *with_label(const char *labels, const char *name, const char *value) {
    json_t *checked = mn_json_text(value);
    const char *next = json_string_value(checked);
    char *escaped = mn_alloc(2 * strlen(next) + 1, 1), *end = escaped;
    for (; *next; next++) {
        if (strchr("\\\"\n", *next)) *end++ = '\\';
        *end++ = *next == '\n' ? 'n' : *next;
    }
    char *all = mn_format("%s%s%s=\"%s\"", labels, *labels ? "," : "", name, escaped);
    free(escaped);
    json_decref(checked);
    return all;
}

static void put(struct sheet *sheet, const char *name, const char *labels, double value,
                const char *help) {
    size_t i = 0;
    while (i < sheet->count && strcmp(sheet->families[i]->name, name) != 0) i++;
    if (i == sheet->count) {
        struct family *family =
            MN_APPEND(sheet->families, sheet->count, mn_alloc(1, sizeof *family));
        *family = (struct family){name, .help = help};
        family->stream = open_memstream(&family->samples, &family->bytes);
        if (!family->stream) abort();
    }
    FILE *stream = sheet->families[i]->stream;
    if (isfinite(value))
        fprintf(stream, "monsoon_%s{%s} %.15g\n", name, labels, value);
    else
        fprintf(stream, "monsoon_%s{%s} NaN\n", name, labels);
}

/* With one more label. */
static void put_by(struct sheet *sheet, const char *name, const char *labels, const char *label,
                   const char *label_value, double value, const char *help) {
    char *all = with_label(labels, label, label_value);
    put(sheet, name, all, value, help);
    free(all);
}

/* Releases the sheet. Free the text. */
static char *print(struct sheet *sheet, size_t *bytes) {
    char *text;
    FILE *stream = open_memstream(&text, bytes);
    if (!stream) abort();
    for (size_t i = 0; i < sheet->count; i++) {
        struct family *family = sheet->families[i];
        fclose(family->stream);
        fprintf(stream, "# HELP monsoon_%s %s\n# TYPE monsoon_%s %s\n%s", family->name,
                family->help, family->name, strstr(family->name, "_total") ? "counter" : "gauge",
                family->samples);
        free(family->samples);
        free(family);
    }
    free(sheet->families);
    fclose(stream);
    return text;
}

static void put_gpu(struct sheet *sheet, const char *node, size_t index, const Mn__GpuUsage *gpu) {
    char *labels = mn_format("%s,gpu=\"%zu\"", node, index);
    if (gpu->has_busy)
        put(sheet, "gpu_busy_ratio", labels, gpu->busy, "The part of the time that a GPU works.");
    if (gpu->has_memory_used_bytes)
        put(sheet, "gpu_memory_used_bytes", labels, (double)gpu->memory_used_bytes,
            "A GPU's memory in use.");
    if (gpu->has_memory_bytes)
        put(sheet, "gpu_memory_bytes", labels, (double)gpu->memory_bytes, "A GPU's memory.");
    free(labels);
}

static void put_usage(struct sheet *sheet, const char *labels, const Mn__Usage *usage) {
    if (usage->has_cores) put(sheet, "host_cores", labels, usage->cores, "A node's host's cores.");
    if (usage->has_cpu_busy)
        put(sheet, "host_cpu_busy_ratio", labels, usage->cpu_busy,
            "The part of those cores in use.");
    if (usage->has_memory_bytes) {
        put(sheet, "host_memory_bytes", labels, (double)usage->memory_bytes,
            "A node's host's memory.");
        put(sheet, "host_memory_used_bytes", labels, (double)usage->memory_used_bytes,
            "The part of that memory that is not available.");
    }
    if (usage->has_process_cores)
        put(sheet, "node_busy_cores", labels, usage->process_cores,
            "Cores that the daemon itself uses.");
    if (usage->has_process_memory_bytes)
        put(sheet, "node_memory_bytes", labels, (double)usage->process_memory_bytes,
            "The daemon's own memory, without the files and regions that it has mapped.");
    for (size_t i = 0; i < usage->n_gpus; i++) put_gpu(sheet, labels, i, usage->gpus[i]);
}

static void put_node(struct sheet *sheet, const Mn__NodeStatus *node) {
    char *identity =
        mn_format("node=\"%016" PRIx64 "\",role=\"%s\"", node->id, mn_node_role_name(node->role));
    char *labels = with_label(identity, "host", node->host);
    bool is_dead = node->state == MN__NODE_STATUS__STATE__DEAD;
    put(sheet, "node_up", labels, !is_dead, "1 unless the node is taken for dead.");
    if (node->role == MN__NODE_STATUS__ROLE__WORKER) {
        put(sheet, "worker_slots", labels, node->slots, "Tasks that a worker can run.");
        put(sheet, "worker_tasks", labels, node->load, "Tasks that a worker runs.");
    } else if (node->role == MN__NODE_STATUS__ROLE__SERVER) {
        put(sheet, "server_shards", labels, node->load, "Jobs of which a server holds a part.");
        put(sheet, "server_chunks", labels, (double)node->chunks, "Chunks that a server holds.");
    }
    if (node->usage && !is_dead) put_usage(sheet, labels, node->usage);
    free(labels);
    free(identity);
}

static int put_nodes(struct sheet *sheet) {
    const Mn__Response *response;
    MN_TRY(sheet->ask(sheet->context, MN_REQUEST(LIST_NODES, list_nodes, true), &response));
    const Mn__NodeList *list = response->nodes;
    for (int role = 0; role <= MN__NODE_STATUS__ROLE__SCHEDULER; role++) {
        char *labels = with_label("", "role", mn_node_role_name(role));
        for (int state = 0; state <= MN__NODE_STATUS__STATE__FAULTY; state++) {
            size_t count = 0;
            for (size_t i = 0; i < list->n_nodes; i++)
                count += (int)list->nodes[i]->role == role && (int)list->nodes[i]->state == state;
            put_by(sheet, "nodes", labels, "state", mn_node_state_name(state), (double)count,
                   "Nodes that the scheduler knows.");
        }
        free(labels);
    }
    for (size_t i = 0; i < list->n_nodes; i++) put_node(sheet, list->nodes[i]);
    return MN_OK;
}

static int put_queues(struct sheet *sheet) {
    const Mn__Response *response;
    MN_TRY(sheet->ask(sheet->context, MN_REQUEST(LIST_QUEUES, list_queues, true), &response));
    for (size_t i = 0; i < response->queues->n_queues; i++) {
        const Mn__QueueStatus *status = response->queues->queues[i];
        char *labels = with_label("", "queue", status->queue->name);
        put(sheet, "queue_share", labels, status->queue->share, "A queue's weight.");
        put(sheet, "queue_use_ratio", labels, status->use,
            "The largest part of any of the cluster's resources that a queue holds.");
        put(sheet, "queue_queued_jobs", labels, status->queued, "Jobs that wait in a queue.");
        put(sheet, "queue_running_jobs", labels, status->running, "A queue's jobs that run.");
        free(labels);
    }
    return MN_OK;
}

static void put_chart(struct sheet *sheet, const char *labels, const Mn__Chart *chart) {
    static const char *const phases[] = {"data", "compute", "network"};
    uint64_t spent_us[MN_COUNT(phases)] = {0}, steps = 0;
    for (size_t i = 0; i < chart->n_ranks; i++) {
        steps += chart->ranks[i]->tickets;
        spent_us[0] += chart->ranks[i]->times->data_us;
        spent_us[1] += chart->ranks[i]->times->compute_us;
        spent_us[2] += chart->ranks[i]->times->network_us;
    }
    put(sheet, "job_steps_total", labels, (double)steps, "Steps that a job's tasks have taken.");
    for (size_t i = 0; i < MN_COUNT(phases); i++)
        put_by(sheet, "job_step_seconds_total", labels, "phase", phases[i],
               (double)spent_us[i] / 1e6, "Where those steps' time went.");

    const Mn__Finding *test = chart->n_tests ? chart->tests[chart->n_tests - 1] : NULL;
    for (size_t i = 0; test && i < test->n_scores; i++) {
        size_t first = 0; /* a series may be given only once */
        while (strcmp(test->scores[first]->name, test->scores[i]->name) != 0) first++;
        if (first == i)
            put_by(sheet, "job_test_score", labels, "score", test->scores[i]->name,
                   test->scores[i]->value, "The results of a job's latest test.");
    }
}

static void put_job(struct sheet *sheet, const Mn__JobStatus *job) {
    char *id = mn_format("job_id=\"%" PRIu64 "\"", job->id);
    char *named = with_label(id, "name", job->name), *owned = with_label(named, "user", job->user);
    put_by(sheet, "job_info", owned, "queue", job->queue ? job->queue : "", 1,
           "The name, owner and queue of a running job.");
    put(sheet, "job_workers", id, job->workers, "The tasks that a job has.");
    if (job->has_progress)
        put(sheet, "job_progress_ratio", id, job->progress, "How much of a job is done.");
    if (job->has_loss) put(sheet, "job_loss", id, job->loss, "A job's recent training loss.");
    if (job->end_iteration || job->iteration) {
        const Mn__Totals *totals = job->totals;
        put(sheet, "job_iteration", id, (double)job->iteration, "Iterations that are done.");
        put(sheet, "job_samples_total", id, (double)totals->samples, "Samples trained on.");
        put(sheet, "job_redone_iterations_total", id, (double)job->redone_iterations,
            "Iterations lost to rollbacks.");
        put(sheet, "job_staleness_mean", id,
            (double)totals->staleness_sum / (double)MN_MAX(totals->updates, 1),
            "Updates between a pull and its push, over the whole job.");
        Mn__Chart *chart;
        mn_chart_store_read(sheet->charts, job->id, &chart, &(struct mn_error){0});
        if (chart) put_chart(sheet, id, chart);
        mn_message_free(chart);
    }
    free(owned);
    free(named);
    free(id);
}

static void put_table(struct sheet *sheet, const char *labels, const Mn__TableState *table) {
    put(sheet, "table_rows", labels, (double)table->rows, "A table's rows.");
    put(sheet, "table_bytes", labels, (double)table->bytes,
        "What one replica of them would take in memory.");
    put(sheet, "table_memory_bytes", labels, (double)table->memory_bytes,
        "The part of that which is in memory.");
    put(sheet, "table_hits_total", labels, (double)table->hits, "Rows that were found in memory.");
    put(sheet, "table_misses_total", labels, (double)table->misses,
        "Rows that were read from a disk.");
    if (table->hits + table->misses)
        put(sheet, "table_hit_ratio", labels,
            (double)table->hits / (double)(table->hits + table->misses),
            "The hits, as a part of both.");
    put(sheet, "table_evictions_total", labels, (double)table->evictions,
        "Rows that were deleted by a cap, or by expiry.");
}

static void put_rounds(struct sheet *sheet, const char *id, const Mn__TaskStatus *task) {
    const Mn__RoundTotals *totals = task->rounds;
    char *labels = mn_format("%s,rank=\"%" PRIu32 "\"", id, task->rank);
    put(sheet, "task_rounds_total", labels, (double)totals->rounds,
        "Rounds of local steps that a task has taken part in.");
    put(sheet, "task_round_steps_total", labels, (double)totals->steps, "Its steps in those.");
    put(sheet, "task_late_fragments_total", labels, (double)totals->late_rounds,
        "Fragments that it sent after their round had closed.");
    put(sheet, "task_sent_bytes_total", labels, (double)totals->sent_bytes,
        "The bytes of the differences that it has sent.");
    put(sheet, "task_received_bytes_total", labels, (double)totals->received_bytes,
        "The bytes of the values that it has received.");
    put(sheet, "task_wait_seconds_total", labels, (double)totals->wait_us / 1e6,
        "The time for which its training has stood still.");
    free(labels);
}

static int put_details(struct sheet *sheet, uint64_t job) {
    Mn__Watch watch = {MN_MESSAGE(watch), .job = job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = true};
    const Mn__Response *response;
    MN_TRY(sheet->ask(sheet->context, MN_REQUEST(WATCH, watch, &watch), &response));
    char *id = mn_format("job_id=\"%" PRIu64 "\"", job);
    for (size_t i = 0; i < response->job->n_tables; i++) {
        char *labels = with_label(id, "table", response->job->tables[i]->name);
        put_table(sheet, labels, response->job->tables[i]);
        free(labels);
    }
    /* A series may be given only once, and a rank has one task that runs. */
    for (size_t i = 0; i < response->job->n_tasks; i++) {
        const Mn__TaskStatus *task = response->job->tasks[i];
        if (task->rounds && task->state == MN__TASK_STATUS__STATE__RUNNING)
            put_rounds(sheet, id, task);
    }
    free(id);
    return MN_OK;
}

static int put_jobs(struct sheet *sheet) {
    Mn__JobStatus__State running = MN__JOB_STATUS__STATE__RUNNING;
    Mn__JobQuery query = {MN_MESSAGE(job_query), .n_states = 1, .states = &running};
    for (;;) {
        const Mn__Response *response;
        MN_TRY(sheet->ask(sheet->context, MN_REQUEST(LIST_JOBS, list_jobs, &query), &response));
        const Mn__JobList *list = response->jobs;
        for (size_t i = 0; !query.has_before && i < list->n_counts; i++)
            put_by(sheet, "jobs", "", "state", mn_job_state_name((Mn__JobStatus__State)i),
                   (double)list->counts[i], "Jobs in the queues and the history.");
        for (size_t i = 0; i < list->n_jobs; i++) {
            put_job(sheet, list->jobs[i]);
            if (list->jobs[i]->servers)
                MN_APPEND(sheet->placed_jobs, sheet->placed_count, list->jobs[i]->id);
        }
        if (list->n_jobs == 0 || list->older == 0) return MN_OK;
        query.has_before = true;
        query.before = list->jobs[list->n_jobs - 1]->id;
    }
}

int mn_metrics_collect(mn_metrics_asker *ask, void *context, struct mn_chart_store *charts,
                       char **text, size_t *bytes) {
    struct sheet sheet = {.ask = ask, .context = context, .charts = charts};
    put_by(&sheet, "build_info", "", "version", MN_VERSION, 1, "The scheduler's version.");
    int code = put_nodes(&sheet);
    if (code == MN_OK) code = put_queues(&sheet);
    if (code == MN_OK) code = put_jobs(&sheet);
    for (size_t i = 0; i < sheet.placed_count && code == MN_OK; i++)
        code = put_details(&sheet, sheet.placed_jobs[i]);
    free(sheet.placed_jobs);
    *text = print(&sheet, bytes);
    if (code != MN_OK) free(*text);
    return code;
}
