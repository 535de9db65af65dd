#include "scheduler/attempt/news.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

void mn_news_add(struct mn_news_queue *queue, struct mn_news news) {
    news.text = mn_copy_text(news.text);
    MN_APPEND(queue->items, queue->count, news);
}

void mn_news_release(struct mn_news_queue *queue) {
    for (size_t i = 0; i < queue->count; i++) free((char *)queue->items[i].text);
    free(queue->items);
    *queue = (struct mn_news_queue){0};
}
