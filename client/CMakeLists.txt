monsoon_module(client USES mn_proto mn_kernels)
