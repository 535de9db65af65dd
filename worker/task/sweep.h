/* Clears away tasks' private folders. */
#pragma once

/* For a folder whose runner is gone: kills what is left of the task, and removes the folder. It
 * leaves alone one that is in use, and unless we are root, one that is not ours. */
void mn_task_sweep(const char *folder);
