/* Clears away tasks' private folders. */
#pragma once

/* For a folder whose runner is gone: kills what is left of the task, and removes the folder. It
 * leaves alone one that is in use, and unless we are root, one that is not ours. */
void mn_task_sweep(const char *folder);

/* For a runner that is about to be isolated, and can then empty its folder but not remove it: has
 * that done when it exits, even if the worker is gone. Call it before adopting orphans. */
void mn_task_folder_remove_at_exit(const char *folder);
