/* On Linux torch runs on GNU's OpenMP runtime, while clang's code calls LLVM's. This passes those calls on to torch's. */
#if defined(__clang__) && defined(__linux__)
#include <stdarg.h>
#include "vectors.h"

void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned), GOMP_barrier(void);
int omp_get_num_threads(void);
static _Thread_local int wanted;
#define SIX(i) at[i], at[i + 1], at[i + 2], at[i + 3], at[i + 4], at[i + 5]
static void enter(void **at) { ((void (*)(int *, ...))at[0])(&(int){0}, &(int){0}, SIX(1), SIX(7), SIX(13), SIX(19)); }

void __kmpc_fork_call(void *place, int count, void *body, ...) {
    void *at[25] = {body}; /* The parallel region, and the variables that it captures. */
    va_list captured;
    va_start(captured, body);
    EACH(i, count) i < 24 ? (void)(at[1 + i] = va_arg(captured, void *)) : abort();
    GOMP_parallel((void (*)(void *))enter, at, wanted, 0);
}

/* Narrows a loop's bounds to this thread's first chunk. Schedule 33 is static with a given chunk. */
void __kmpc_for_static_init_8(void *place, int id, int schedule, int *last, word *low, word *high, word *stride, word step,
                              word chunk) {
    word threads = omp_get_num_threads();
    if ((schedule & 255) != 33) chunk = (*high - *low + threads) / threads;
    *low += omp_get_thread_num() * chunk, *high = *low + chunk - 1, *stride = threads * chunk;
}
__typeof__(__kmpc_for_static_init_8) __kmpc_for_static_init_8u __attribute__((alias("__kmpc_for_static_init_8")));
void __kmpc_push_num_threads(void *place, int id, int threads) { wanted = threads; }
void __kmpc_barrier(void *place, int id) { GOMP_barrier(); }
int __kmpc_global_thread_num(void *place) { return 0; }
void __kmpc_for_static_fini(void *place, int id) {}
void __kmpc_serialized_parallel(void *place, int id) {}
void __kmpc_end_serialized_parallel(void *place, int id) {}
#endif
