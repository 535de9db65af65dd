/* A thread that faults in memory a little ahead of its use. A fresh huge page costs a tenth of a
 * millisecond on bare metal, but twenty on a virtual machine whose host must find it first. */
#pragma once

#include <stddef.h>

struct mn_prefaulter;

/* NULL if no thread can be started; the other calls accept that. */
struct mn_prefaulter *mn_prefaulter_new(void);
void mn_prefaulter_free(struct mn_prefaulter *prefaulter);

/* Memory is being used up to `reached`, and there is more up to `end`. It must stay mapped until
 * the prefaulter is freed. No contents are changed. */
void mn_prefaulter_follow(struct mn_prefaulter *prefaulter, char *reached, char *end);
