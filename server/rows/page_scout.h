/* A thread that faults in memory a little ahead of its use. A fresh huge page costs a tenth of a
 * millisecond on bare metal, but twenty on a virtual machine whose host must find it first. */
#pragma once

#include <stddef.h>

struct mn_page_scout;

/* NULL if no thread can be started; the other calls accept that. */
struct mn_page_scout *mn_page_scout_new(void);
void mn_page_scout_free(struct mn_page_scout *scout);

/* Memory is being used up to `reached`, and there is more up to `end`. It must stay mapped until
 * the scout is freed. No contents are changed. */
void mn_page_scout_follow(struct mn_page_scout *scout, char *reached, char *end);
