// Other headers name these types. None of the library's functions is emulated.
#pragma once
typedef enum { CUSOLVER_STATUS_SUCCESS } cusolverStatus_t;
