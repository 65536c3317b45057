/* Calls two exported kernels; test_export.py builds it, and compares the files that it leaves.
 *
 * The linker wraps four functions of the C library, so that the program can count allocations and
 * threads, make an allocation fail, seem to have CORES processors, and find /proc and /sys in the
 * current folder. QUOTA in the environment is the number of cores that those allow. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dense.h"
#include "rows.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))
enum { M = 24, N = 40, K = 32, CORES = 5, CALLERS = 4 };

static int allocations, threads, memory_is_short;
static float a[M * K], b[K * N], bias[N], first[M * N];
static void *packed;

void *__real_calloc(size_t count, size_t size);
int __real_open(const char *name, int flags, ...);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_calloc(size_t count, size_t size) {
    __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
    return memory_is_short ? NULL : __real_calloc(count, size);
}

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *how, void *(*run)(void *), void *arg) {
    __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
    return __real_pthread_create(id, how, run, arg);
}

int __wrap_sched_getaffinity(pid_t process, size_t size, unsigned char *mask) {
    memset(mask, 0, size);
    mask[0] = (1 << CORES) - 1;
    return process;
}

int __wrap_open(const char *name, int flags) { return __real_open(name + 1, flags); }

static void load(const char *name, void *data, size_t size) {
    FILE *file = fopen(name, "rb");
    CHECK(file && fread(data, size, 1, file) == 1 && fclose(file) == 0);
}

static void save(const char *name, const void *data, size_t size) {
    FILE *file = fopen(name, "wb");
    CHECK(file && fwrite(data, size, 1, file) == 1 && fclose(file) == 0);
}

static void *call_often(void *unused) {
    for (int n = 0; n < 200; n++) {
        float result[M * N] = {0};
        CHECK((n % 2 ? dense_run(packed, a, result) : dense(a, b, bias, result)) == 0);
        CHECK(memcmp(result, first, sizeof first) == 0);
    }
    return unused;
}

int main(void) {
    static float largest[M], halves[M * N], zeros[M * N];
    static uint16_t narrow[M * N];
    const char *limit = getenv(getenv("QUOTA") ? "QUOTA" : "METASCHEDULE_THREADS");
    const int helpers = (limit ? atoi(limit) : CORES) - 1;
    void *filled = malloc(dense_PACKED_BYTES);
    pthread_t callers[CALLERS];
    load("A", a, sizeof a), load("B", b, sizeof b), load("bias", bias, sizeof bias);

    CHECK(dense(a, NULL, bias, first) == METASCHEDULE_NULL_POINTER);
    CHECK(dense_pack(b, bias, NULL) == METASCHEDULE_NULL_POINTER);
    CHECK(dense(first + M * N - 1, b, bias, first) == METASCHEDULE_OVERLAP);
    CHECK(rows(first, halves + 1, halves, narrow) == METASCHEDULE_OVERLAP);
    memory_is_short = 1;
    CHECK(dense(a, b, bias, first) == METASCHEDULE_NO_MEMORY);
    memory_is_short = 0;
    CHECK(memcmp(first, zeros, sizeof first) == 0);

    metaschedule_limit_threads(1);
    CHECK(dense(a, b, bias, first) == METASCHEDULE_OK && threads == 0);
    metaschedule_limit_threads(2);
    CHECK(rows(first, largest, halves, narrow) == METASCHEDULE_OK && threads == 1);
    metaschedule_limit_threads(0);
    CHECK(rows(first, largest, halves, narrow) == METASCHEDULE_OK && threads == helpers);

    CHECK(dense_pack(b, bias, filled) == METASCHEDULE_OK);
    packed = memcpy(malloc(dense_PACKED_BYTES), filled, dense_PACKED_BYTES);
    memset(filled, 0xFF, dense_PACKED_BYTES);
    call_often(NULL);
    allocations = 0;
    call_often(NULL);
    CHECK(allocations == 0 && threads == helpers);

    for (int n = 0; n < CALLERS; n++) CHECK(!__real_pthread_create(&callers[n], NULL, call_often, NULL));
    for (int n = 0, status; n < 3; n++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            call_often(NULL);
            _exit(threads != 2 * helpers);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    for (int n = 0; n < CALLERS; n++) CHECK(!pthread_join(callers[n], NULL));

    save("dense", first, sizeof first), save("largest", largest, sizeof largest);
    save("halves", halves, sizeof halves), save("narrow", narrow, sizeof narrow);
    return 0;
}
