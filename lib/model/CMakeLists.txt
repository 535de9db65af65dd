monsoon_module(model USES mn_public_header mn_kernels mn_transport)
