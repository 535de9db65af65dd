/* What a task of `bench faults` that is going to die says in the job's log. */
#pragma once

#define MN_FIRST_STEP_NOTE "The last rank is at work"
#define MN_LAST_STEP_NOTE "The last rank dies after this step"
