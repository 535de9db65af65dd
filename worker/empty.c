typedef int mn_empty_worker;
