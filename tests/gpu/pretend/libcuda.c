/* A CUDA driver that accepts everything and runs nothing. Triton's own launcher is linked against it. */
#define SUCCEEDS(name) int name() { return 0; }

SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetAttribute) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncGetAttribute) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuPointerGetAttribute)

int launches;

int cuLaunchKernelEx() { launches++; return 0; }

int cuCtxGetCurrent(void **context) { *context = &launches; return 0; }
