/* The real cuDNN looks these up in the driver, and complains aloud if they are missing. It plans
 * without them. */
#define STANDIN_ABSENT(name)                                                                       \
    extern "C" int name() {                                                                        \
        return 3; /* CUDA_ERROR_NOT_INITIALIZED */                                                 \
    }

STANDIN_ABSENT(cuCtxGetCurrent)
STANDIN_ABSENT(cuCtxGetLimit)
STANDIN_ABSENT(cuCtxPopCurrent)
STANDIN_ABSENT(cuCtxPushCurrent)
STANDIN_ABSENT(cuDeviceGet)
STANDIN_ABSENT(cuGetErrorName)
STANDIN_ABSENT(cuGetErrorString)
STANDIN_ABSENT(cuKernelGetAttribute)
STANDIN_ABSENT(cuKernelSetAttribute)
STANDIN_ABSENT(cuLaunchCooperativeKernel)
STANDIN_ABSENT(cuLaunchKernel)
STANDIN_ABSENT(cuLaunchKernelEx)
STANDIN_ABSENT(cuLibraryGetKernel)
STANDIN_ABSENT(cuLibraryLoadData)
STANDIN_ABSENT(cuLibraryLoadFromFile)
STANDIN_ABSENT(cuLibraryUnload)
STANDIN_ABSENT(cuLinkAddData)
STANDIN_ABSENT(cuLinkComplete)
STANDIN_ABSENT(cuLinkCreate)
STANDIN_ABSENT(cuLinkDestroy)
STANDIN_ABSENT(cuOccupancyMaxPotentialClusterSize)
STANDIN_ABSENT(cuStreamGetCtx)
