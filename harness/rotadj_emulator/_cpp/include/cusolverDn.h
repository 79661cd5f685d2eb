// Other headers name these types. None of the library's functions is emulated.
#pragma once
#include <cusolver_common.h>
typedef struct cusolverDnContext* cusolverDnHandle_t;
