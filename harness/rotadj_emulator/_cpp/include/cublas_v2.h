// The part of cuBLAS that the virtual GPU stands in for. NVIDIA's own header is used if it is there.
#pragma once
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <library_types.h>

typedef struct cublasContext* cublasHandle_t;
typedef cudaDataType cublasDataType_t;
typedef enum {
    CUBLAS_STATUS_SUCCESS = 0, CUBLAS_STATUS_NOT_INITIALIZED = 1, CUBLAS_STATUS_ALLOC_FAILED = 3,
    CUBLAS_STATUS_INVALID_VALUE = 7, CUBLAS_STATUS_ARCH_MISMATCH = 8,
    CUBLAS_STATUS_MAPPING_ERROR = 11, CUBLAS_STATUS_EXECUTION_FAILED = 13,
    CUBLAS_STATUS_INTERNAL_ERROR = 14, CUBLAS_STATUS_NOT_SUPPORTED = 15,
    CUBLAS_STATUS_LICENSE_ERROR = 16
} cublasStatus_t;
typedef enum { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C } cublasOperation_t;
typedef enum { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE } cublasPointerMode_t;
typedef enum {
    CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH, CUBLAS_PEDANTIC_MATH, CUBLAS_TF32_TENSOR_OP_MATH,
    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
} cublasMath_t;
typedef enum {
    CUBLAS_GEMM_DFALT = -1, CUBLAS_GEMM_DEFAULT = -1, CUBLAS_GEMM_DFALT_TENSOR_OP = 99,
    CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99
} cublasGemmAlgo_t;
typedef enum {
    CUBLAS_COMPUTE_16F = 64, CUBLAS_COMPUTE_16F_PEDANTIC, CUBLAS_COMPUTE_32F = 68,
    CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC,
    CUBLAS_COMPUTE_32I, CUBLAS_COMPUTE_32I_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_16F,
    CUBLAS_COMPUTE_32F_FAST_16BF, CUBLAS_COMPUTE_32F_FAST_TF32 = 77
} cublasComputeType_t;

#define ROTADJ_PRODUCT cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k
#define ROTADJ_GEMM(letter, T)                                                                  \
    cublasStatus_t cublas##letter##gemm(                                                        \
        ROTADJ_PRODUCT, const T*, const T*, int, const T*, int, const T*, T*, int);             \
    cublasStatus_t cublas##letter##gemmBatched(                                                 \
        ROTADJ_PRODUCT, const T*, const T* const*, int, const T* const*, int, const T*,         \
        T* const*, int, int);                                                                   \
    cublasStatus_t cublas##letter##gemmStridedBatched(                                          \
        ROTADJ_PRODUCT, const T*, const T*, int, long long, const T*, int, long long, const T*, \
        T*, int, long long, int);
#define ROTADJ_GEMM_AND_GEMV(letter, T)                                                      \
    ROTADJ_GEMM(letter, T)                                                                   \
    cublasStatus_t cublas##letter##gemv(                                                     \
        cublasHandle_t, cublasOperation_t, int, int, const T*, const T*, int, const T*, int, \
        const T*, T*, int);
#define ROTADJ_MIXED(Compute)                                                                     \
    cublasStatus_t cublasGemmEx(                                                                  \
        ROTADJ_PRODUCT, const void*, const void*, cudaDataType, int, const void*, cudaDataType,   \
        int, const void*, void*, cudaDataType, int, Compute, cublasGemmAlgo_t)                    \
        __asm__("cublasGemmEx");                                                                  \
    cublasStatus_t cublasGemmStridedBatchedEx(                                                    \
        ROTADJ_PRODUCT, const void*, const void*, cudaDataType, int, long long, const void*,      \
        cudaDataType, int, long long, const void*, void*, cudaDataType, int, long long, int,      \
        Compute, cublasGemmAlgo_t) __asm__("cublasGemmStridedBatchedEx");

#ifdef __cplusplus
ROTADJ_MIXED(cudaDataType)
extern "C" {
ROTADJ_GEMM(H, __half)
#endif
ROTADJ_MIXED(cublasComputeType_t)
ROTADJ_GEMM_AND_GEMV(S, float)
ROTADJ_GEMM_AND_GEMV(D, double)
ROTADJ_GEMM_AND_GEMV(C, cuComplex)
ROTADJ_GEMM_AND_GEMV(Z, cuDoubleComplex)
cublasStatus_t cublasCreate(cublasHandle_t*);
cublasStatus_t cublasDestroy(cublasHandle_t);
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t);
cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t*);
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t);
cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t*);
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t);
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t*);
cublasStatus_t cublasSetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasGetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasSetMatrix(int, int, int, const void*, int, void*, int);
cublasStatus_t cublasGetMatrix(int, int, int, const void*, int, void*, int);
const char* cublasGetStatusName(cublasStatus_t);
const char* cublasGetStatusString(cublasStatus_t);
#ifdef __cplusplus
}
#endif

#define cublasCreate_v2 cublasCreate
#define cublasDestroy_v2 cublasDestroy
#define cublasSetStream_v2 cublasSetStream
#define cublasSgemm_v2 cublasSgemm
#define cublasDgemm_v2 cublasDgemm
#define cublasSgemv_v2 cublasSgemv
#define cublasDgemv_v2 cublasDgemv
