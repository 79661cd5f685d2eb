// The runtime has these two functions, but their header comes in a package of its own.
#pragma once
#include <driver_types.h>
#ifdef __cplusplus
extern "C" {
#endif
cudaError_t cudaProfilerStart(void), cudaProfilerStop(void);
#ifdef __cplusplus
}
#endif
