monsoon_module(kernels USES mn_base)
