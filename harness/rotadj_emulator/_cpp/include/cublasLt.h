// Other headers name these types. None of the library's functions is emulated.
#pragma once
#include <cublas_v2.h>
typedef struct cublasLtContext* cublasLtHandle_t;
