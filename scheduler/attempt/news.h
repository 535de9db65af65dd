/* What has happened to jobs in one step, for the parts of the scheduler outside its core. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum mn_news_kind {
    MN_NEWS_QUEUED,
    MN_NEWS_NOTE,
    MN_NEWS_ENDED,
    MN_NEWS_FORGOTTEN,
    MN_NEWS_TASK_LIVES, /* on a worker that is stopping some; with no job */
    MN_NEWS_SUPERSEDED, /* the outputs of the job's tasks before this one */
};

struct mn_news {
    enum mn_news_kind kind;
    uint64_t job;
    const char *text; /* of a note, or why the job failed */
    uint64_t task;
};

/* Starts zeroed. */
struct mn_news_queue {
    struct mn_news *items;
    size_t count, read_count;
};

/* Keeps a copy of the text, which may be NULL. */
void mn_news_add(struct mn_news_queue *queue, struct mn_news news);
void mn_news_release(struct mn_news_queue *queue);
