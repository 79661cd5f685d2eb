// Finds the loads and stores of host code that touch device memory.
// GCC's address sanitizer, in its form for kernels, calls a function here before each access.
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_BITS = 12, BUCKETS = 1 << 22, MOST_SITES = 64 };

typedef struct { uintptr_t start, stop; } Range;

// How many device ranges touch the pages that share a bucket. Most accesses stop at a zero.
static uint16_t crowd[BUCKETS];
static void* ranges;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// A loop is reported once: these are the instructions heard of since the ranges last changed.
static void* sites[MOST_SITES];
static int site_count;

void (*rotadj_on_host_access)(uintptr_t address, size_t size, int writes);

static int compare(const void* first, const void* second) {
    const Range *a = first, *b = second;
    return a->stop <= b->start ? -1 : b->stop <= a->start;
}

void rotadj_mark(uintptr_t start, size_t size, int is_device) {
    Range range = {start, start + size}, **found;
    pthread_mutex_lock(&lock);
    site_count = 0;
    found = tfind(&range, &ranges, compare);
    if (size && !found == is_device) {
        if (is_device) {
            tsearch(memcpy(malloc(sizeof range), &range, sizeof range), &ranges, compare);
        } else {
            Range* known = *found;
            tdelete(known, &ranges, compare);
            free(known);
        }
        for (uintptr_t page = start >> PAGE_BITS; page <= (range.stop - 1) >> PAGE_BITS; page++)
            crowd[page % BUCKETS] += is_device ? 1 : -1;
    }
    pthread_mutex_unlock(&lock);
}

static void look_closely(uintptr_t address, size_t size, int writes, void* site) {
    Range access = {address, address + size};
    pthread_mutex_lock(&lock);
    int is_new = size && site_count < MOST_SITES && tfind(&access, &ranges, compare);
    for (int n = 0; is_new && n < site_count; n++) is_new = sites[n] != site;
    if (is_new) sites[site_count++] = site;
    pthread_mutex_unlock(&lock);
    if (is_new) rotadj_on_host_access(address, size, writes);
}

// These check an access, and give its pointer back.
#define CHECKED(pointer, size, writes)                     \
    (crowd[((uintptr_t)(pointer) >> PAGE_BITS) % BUCKETS]  \
         ? look_closely((uintptr_t)(pointer), size, writes, __builtin_return_address(0)), pointer : pointer)
#define READ(pointer, size) CHECKED(pointer, size, 0)
#define WRITTEN(pointer, size) CHECKED(pointer, size, 1)

#define OF_SIZE(size)                                              \
    void __asan_load##size##_noabort(void* at) { READ(at, size); } \
    void __asan_store##size##_noabort(void* at) { WRITTEN(at, size); }

OF_SIZE(1) OF_SIZE(2) OF_SIZE(4) OF_SIZE(8) OF_SIZE(16)
void __asan_loadN_noabort(void* at, size_t size) { READ(at, size); }
void __asan_storeN_noabort(void* at, size_t size) { WRITTEN(at, size); }
void __asan_handle_no_return(void) {}
void __asan_before_dynamic_init(const char* module) {}
void __asan_after_dynamic_init(void) {}

// The C library is not instrumented, so the linker sends its usual copiers through here.
void* __wrap_memmove(void* to, void* from, size_t n) { return memmove(WRITTEN(to, n), READ(from, n), n); }
void* __wrap_memcpy(void* to, void* from, size_t n) { return memcpy(WRITTEN(to, n), READ(from, n), n); }
void* __wrap_memset(void* to, int byte, size_t n) { return memset(WRITTEN(to, n), byte, n); }
int __wrap_memcmp(void* a, void* b, size_t n) { return memcmp(READ(a, n), READ(b, n), n); }
size_t __wrap_fread(void* to, size_t size, size_t n, FILE* f) { return fread(WRITTEN(to, size * n), size, n, f); }
size_t __wrap_fwrite(void* from, size_t size, size_t n, FILE* f) { return fwrite(READ(from, size * n), size, n, f); }
