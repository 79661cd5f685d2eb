// cuBLAS, as far as programs name it. NVIDIA's own header is used if it is there.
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
typedef enum { CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER, CUBLAS_FILL_MODE_FULL } cublasFillMode_t;
typedef enum { CUBLAS_DIAG_NON_UNIT, CUBLAS_DIAG_UNIT } cublasDiagType_t;
typedef enum { CUBLAS_SIDE_LEFT, CUBLAS_SIDE_RIGHT } cublasSideMode_t;
typedef enum { CUBLAS_ATOMICS_NOT_ALLOWED, CUBLAS_ATOMICS_ALLOWED } cublasAtomicsMode_t;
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
cublasStatus_t cublasCreate(cublasHandle_t*), cublasDestroy(cublasHandle_t);
#define ROTADJ_SETTING(name, T) \
    cublasStatus_t cublasSet##name(cublasHandle_t, T), cublasGet##name(cublasHandle_t, T*);
ROTADJ_SETTING(Stream, cudaStream_t)
ROTADJ_SETTING(PointerMode, cublasPointerMode_t)
ROTADJ_SETTING(MathMode, cublasMath_t)
cublasStatus_t cublasSetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasGetVector(int, int, const void*, int, void*, int);
cublasStatus_t cublasSetMatrix(int, int, int, const void*, int, void*, int);
cublasStatus_t cublasGetMatrix(int, int, int, const void*, int, void*, int);
const char *cublasGetStatusName(cublasStatus_t), *cublasGetStatusString(cublasStatus_t);

// These are refused when they are called, so their arguments do not matter.
typedef cublasStatus_t rotadjRefused(cublasHandle_t, ...);
#define SDCZ(name) cublasS##name, cublasD##name, cublasC##name, cublasZ##name
rotadjRefused SDCZ(asum), SDCZ(axpy), SDCZ(copy), SDCZ(dot), SDCZ(dotc), SDCZ(dotu), SDCZ(nrm2), SDCZ(rot), SDCZ(rotg),
    SDCZ(scal), SDCZ(swap), SDCZ(gbmv), SDCZ(ger), SDCZ(gerc), SDCZ(geru), SDCZ(hemv), SDCZ(her), SDCZ(her2),
    SDCZ(sbmv), SDCZ(spmv), SDCZ(spr), SDCZ(symv), SDCZ(syr), SDCZ(syr2), SDCZ(tbmv), SDCZ(tbsv), SDCZ(tpmv),
    SDCZ(tpsv), SDCZ(trmv), SDCZ(trsv), SDCZ(gemvBatched), SDCZ(gemvStridedBatched), SDCZ(dgmm), SDCZ(geam),
    SDCZ(gemm3m), SDCZ(gemmEx), SDCZ(hemm), SDCZ(herk), SDCZ(symm), SDCZ(syrk), SDCZ(syr2k), SDCZ(syrkx), SDCZ(trmm),
    SDCZ(trsm), SDCZ(trsmBatched), SDCZ(gelsBatched), SDCZ(geqrfBatched), SDCZ(getrfBatched), SDCZ(getriBatched),
    SDCZ(getrsBatched), SDCZ(matinvBatched);
#undef SDCZ
rotadjRefused cublasIsamax, cublasIdamax, cublasIcamax, cublasIzamax, cublasIsamin, cublasIdamin, cublasIcamin,
    cublasIzamin, cublasScasum, cublasDzasum, cublasScnrm2, cublasDznrm2, cublasCsscal, cublasZdscal, cublasAxpyEx,
    cublasDotEx, cublasNrm2Ex, cublasScalEx, cublasGemmBatchedEx, cublasGemmGroupedBatchedEx, cublasGetVersion,
    cublasSetWorkspace, cublasSetAtomicsMode, cublasGetAtomicsMode;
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
