monsoon_module(node USES mn_transport)
