typedef int mn_empty_server;
