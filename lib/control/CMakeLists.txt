monsoon_module(control USES mn_transport)
