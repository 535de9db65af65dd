typedef int mn_empty_client;
