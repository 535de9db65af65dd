typedef int mn_empty_scheduler;
