#include "scheduler/jobs/news.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

void mn_bulletin_add(struct mn_bulletin *bulletin, enum mn_news_kind kind, uint64_t job,
                     const char *text) {
    MN_APPEND(bulletin->items, bulletin->count,
              (struct mn_news){kind, job, .text = mn_copy_text(text)});
}

void mn_bulletin_add_task(struct mn_bulletin *bulletin, enum mn_news_kind kind, uint64_t job,
                          uint64_t task) {
    MN_APPEND(bulletin->items, bulletin->count, (struct mn_news){kind, job, .task = task});
}

void mn_bulletin_release(struct mn_bulletin *bulletin) {
    for (size_t i = 0; i < bulletin->count; i++) free((char *)bulletin->items[i].text);
    free(bulletin->items);
    *bulletin = (struct mn_bulletin){0};
}
