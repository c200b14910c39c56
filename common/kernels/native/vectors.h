/* What the kernels share. Arrays are float32 unless marked, and sizes are counted in numbers. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 }; /* ROWS x 3 vectors of sums stay in registers. */
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif
enum { PANEL = 3 * LANES };
typedef int64_t word;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define VEC(address) (*(vec *)(address))
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define EACH(i, count) for (word i = 0; i < (count); i++)
#ifdef __clang__ /* Given a number, it would unroll before inlining has made `count` a constant. */
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") EACH(i, count)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") EACH(i, count)
#endif
#define VECTORISED(i, count) _Pragma("omp simd") EACH(i, count)

int omp_get_thread_num(void); /* Apple's clang comes without omp.h. */
INLINE word least(word a, word b) { return a < b ? a : b; }

/* exp(x) for x <= 0, to float32's precision, in a form that compilers vectorise. Below -40 it is zero, because
   products of smaller numbers become subnormal, and those are slow. */
INLINE float decay(float x) {
    union { float real; uint32_t bits; } power = {x * 1.44269504f + 12582912.f};
    float n = power.real - 12582912.f, r = x - n * .693359375f + n * 2.12194440e-4f;
    power.bits = x < -40 ? 0 : (power.bits + 127) << 23;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return x < -40 ? 0 : power.real * (1 + r * (1 + r * (.5f + r * (1 / 6.f + r * tail))));
}

/* The element (i, j) is at[i * down + j * across]. If `paired`, each number of the w that it meets is two bfloat16s. */
typedef struct { const float *at; word down, across, paired; } Matrix;

/* sums[rows, columns] += x[rows, depth] * w[depth, columns], for `columns` in whole vectors. Meanwhile it fetches
   from `ahead` as many numbers as w has. */
void multiply(float *sums, Matrix x, const float *w, word rows, word depth, word columns, const float *ahead);

/* Keys and values as [parts, kv heads, room, size]. `spans` has for each sequence its part, first key and end. */
typedef struct { float *keys, *values; word room; const word *spans; } Store;

/* With `tiles` the arithmetic is in bfloat16. `rank` fills whole vectors, or whole tiles, and the bias whole panels. */
typedef struct { const void *weights; const float *bias; const uint16_t *a, *b; word inputs, outputs, rank, tiles, paired; } Linear;

void product(word threads, float *y, const float *x, word rows, const Linear *linear);
void tile_product(word threads, float *y, const float *x, word rows, const Linear *linear);
void norm(word threads, float *y, const float *x, word rows, word size, const float *gain, double epsilon);
void gate(word threads, float *y, const float *x, word rows, word size);
void rotate(word threads, float *y, const float *x, word rows, word stride, word heads, word size, const float *cosines,
            const float *sines);
void attend(word threads, float *y, const float *query, const float *key, const float *value, word value_stride,
            word sequences, word heads, word group, word size, const Store *stores, word count, double scale);
