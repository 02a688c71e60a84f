/* Answers the device queries of the CUDA runtime, the driver and NVML as eight H100s would.
 * Whatever would take GPU memory marks a context, and then fails or does nothing. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <string.h>

static int has_context;

cudaError_t cudaGetDeviceCount(int *count) { *count = 8; return 0; }
cudaError_t cudaGetDevice(int *device) { *device = 0; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaSetDevice(int device) { has_context = 1; return 0; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    has_context = 1;
    *free = *total = 80ul << 30;
    return 0;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "NVIDIA H100", .major = 9, .totalGlobalMem = 80ul << 30,
        .multiProcessorCount = 132, .warpSize = 32,
    };
    return 0;
}
cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **found, unsigned version, unsigned long long flags,
    enum cudaDriverEntryPointQueryResult *result
) {
    *found = dlsym(RTLD_DEFAULT, name);
    if (result) *result = *found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context && device == 0;
    return 0;
}

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 8; return 0; }
