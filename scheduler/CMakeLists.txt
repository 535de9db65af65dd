monsoon_module(scheduler USES mn_client)
