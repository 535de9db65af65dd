typedef int mn_empty_kernels;
