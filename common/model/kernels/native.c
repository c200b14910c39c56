/* Decoding on a CPU, in float32. native.py compiles this for the machine at hand.

   A decoding step multiplies a few rows by every weight. A matrix library first waits for a block of weights and then
   computes with it; here the next block is fetched during the arithmetic, so a step costs little more than the reading. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 }; /* ROWS x 3 sums stay in registers. */
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif
enum { PANEL = 3 * LANES, DEPTH = 96, CHUNK = 64 };
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

int64_t panel(void) { return PANEL; }

/* exp(x) for x <= 0, to one part in ten million, in a form that compilers vectorise. */
INLINE float decay(float x) {
    x = x < -87.f ? -87.f : x;
    union { float real; uint32_t bits; } power = {x * 1.44269504f + 12582912.f};
    float n = power.real - 12582912.f, r = x - n * .693359375f + n * 2.12194440e-4f;
    power.bits = (power.bits + 127) << 23;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return power.real * (1 + r * (1 + r * (.5f + r * (1 / 6.f + r * tail))));
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

INLINE float across(vec x) {
    union { vec whole; float __attribute__((vector_size(16))) quarters[LANES / 4]; } own = {x};
    UNROLLED for (int i = 1; i < LANES / 4; i++) own.quarters[0] += own.quarters[i];
    return (own.quarters[0][0] + own.quarters[0][2]) + (own.quarters[0][1] + own.quarters[0][3]);
}

void norm(int64_t threads, float *y, const float *x, int64_t rows, int64_t size, const float *gain, double epsilon) {
#pragma omp parallel for num_threads(threads) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        const float *own = x + row * size, scale = 1 / sqrtf(dot(own, own, size) / size + (float)epsilon);
        for (int64_t i = 0; i < size; i++) y[row * size + i] = own[i] * scale * gain[i];
    }
}

/* silu(gate) * up, for rows that hold the two side by side. */
void gate(int64_t threads, float *y, const float *x, int64_t rows, int64_t size) {
#pragma omp parallel for num_threads(threads) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        const float *own = x + 2 * row * size;
#pragma omp simd
        for (int64_t i = 0; i < size; i++) {
            float small = decay(-fabsf(own[i]));
            y[row * size + i] = own[i] * (own[i] < 0 ? small : 1) / (1 + small) * own[size + i];
        }
    }
}

/* Rotary positions. A token has `heads` heads of `size`, and the next token's are `stride` further. */
void rotate(int64_t threads, float *y, const float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size,
            const float *cosines, const float *sines) {
#pragma omp parallel for num_threads(threads) if (rows > 32)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0, half = size / 2; head < heads; head++) {
            const float *own = x + row * stride + head * size, *c = cosines + row * size, *s = sines + row * size;
            float *out = y + (row * heads + head) * size;
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                out[i] = own[i] * c[i] - own[half + i] * s[i];
                out[half + i] = own[half + i] * c[half + i] + own[i] * s[half + i];
            }
        }
}

/* Adds `rows` rows of x times a block of weights to `sums`. Each round fetches `pace` more bytes from `ahead`. */
INLINE void tile(const int rows, vec (*sums)[3], const float *x, int64_t stride, const vec *weights, int64_t depth,
                 const char *ahead, int64_t pace) {
    vec own[ROWS][3];
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int j = 0; j < 3; j++) own[row][j] = sums[row][j];
    for (int64_t i = 0; i < depth; i++, weights += 3, ahead += pace) {
        UNROLLED for (int line = 0; line < 4 * PANEL; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int j = 0; j < 3; j++) own[row][j] += x[row * stride + i] * weights[j];
    }
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int j = 0; j < 3; j++) sums[row][j] = own[row][j];
}

/* y = x * W + bias, with W as [panels, inputs, PANEL]. A row's result does not depend on the other rows. */
void product(int64_t threads, float *y, const float *x, int64_t rows, int64_t inputs, int64_t outputs,
             const float *weights, const float *bias) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t first = 0; first < rows; first += CHUNK)
        for (int64_t column = 0; column < outputs; column += PANEL) {
            int64_t count = rows - first < CHUNK ? rows - first : CHUNK, tiles = (count + ROWS - 1) / ROWS;
            int64_t width = outputs - column < PANEL ? outputs - column : PANEL, pace = 4 * PANEL / tiles;
            vec sums[CHUNK][3] __attribute__((aligned(64)));
            memset(sums, 0, count * sizeof *sums);
            for (int64_t start = 0; start < inputs; start += DEPTH) {
                const float *block = weights + column * inputs + start * PANEL;
                int64_t depth = inputs - start < DEPTH ? inputs - start : DEPTH, row = 0;
#define TILES(size) \
    for (; row + size <= count; row += size) \
    tile(size, sums + row, x + (first + row) * inputs + start, inputs, (const vec *)block, depth, \
         (const char *)(block + DEPTH * PANEL) + row / ROWS * depth * pace, pace)
                TILES(ROWS);
                TILES(4);
                TILES(2);
                TILES(1);
            }
            for (int64_t row = 0; row < count; row++)
                for (int64_t j = 0; j < width; j++)
                    y[(first + row) * outputs + column + j] = ((float *)sums[row])[j] + (bias ? bias[column + j] : 0);
        }
}

/* Keys and values as [parts, kv heads, room, size]. `spans` has for each lane its part, first key and end. */
typedef struct { float *keys, *values; int64_t room; const int64_t *spans; } Store;
enum { BLOCK = 128 };

/* One new token for each lane. Its key and value end the last store's span. A block of keys is read from memory once
   for all the heads that share it, and the softmax is kept as a running peak and total. */
void attend(int64_t threads, float *y, const float *query, const float *key, const float *value, int64_t value_stride,
            int64_t lanes, int64_t heads, int64_t group, int64_t size, const Store *stores, int64_t count, double scale) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t lane = 0; lane < lanes; lane++) {
            float peak[group], total[group], scores[BLOCK], *out = y + (lane * heads + head) * group * size;
            for (int64_t g = 0; g < group; g++) peak[g] = -INFINITY, total[g] = 0;
            memset(out, 0, 4 * group * size);
            for (const Store *store = stores; store < stores + count; store++) {
                const int64_t *span = store->spans + 3 * lane, base = (span[0] * heads + head) * store->room;
                if (store == stores + count - 1) {
                    memcpy(store->keys + (base + span[2] - 1) * size, key + (lane * heads + head) * size, 4 * size);
                    memcpy(store->values + (base + span[2] - 1) * size, value + lane * value_stride + head * size, 4 * size);
                }
                for (int64_t start = span[1]; start < span[2]; start += BLOCK)
                    for (int64_t g = 0; g < group; g++) {
                        const float *keys = store->keys + (base + start) * size, *values = store->values + (base + start) * size;
                        const float *q = query + ((lane * heads + head) * group + g) * size;
                        int64_t length = span[2] - start < BLOCK ? span[2] - start : BLOCK;
                        float top = peak[g], sum = 0;
                        for (int64_t j = 0; j < length; j++) {
                            vec along = {0};
                            for (int64_t i = 0; i < size; i += LANES) {
                                if (g == 0) __builtin_prefetch(values + j * size + i, 0, 2);
                                else if (g == 1) __builtin_prefetch(keys + (BLOCK + j) * size + i, 0, 2);
                                along += *(const vec *)(q + i) * *(const vec *)(keys + j * size + i);
                            }
                            scores[j] = across(along) * (float)scale;
                            top = scores[j] > top ? scores[j] : top;
                        }
#pragma omp simd reduction(+ : sum)
                        for (int64_t j = 0; j < length; j++) sum += scores[j] = decay(scores[j] - top);
                        float kept = decay(peak[g] - top);
                        peak[g] = top, total[g] = total[g] * kept + sum;
                        for (int64_t i = 0; i < size; i += LANES) {
                            vec *own = (vec *)(out + g * size + i), parts[4] = {*own * kept};
                            int64_t j = 0;
                            for (; j + 4 <= length; j += 4)
                                UNROLLED for (int u = 0; u < 4; u++) parts[u] += scores[j + u] * *(const vec *)(values + (j + u) * size + i);
                            for (; j < length; j++) parts[0] += scores[j] * *(const vec *)(values + j * size + i);
                            *own = parts[0] + parts[1] + parts[2] + parts[3];
                        }
                    }
            }
            for (int64_t g = 0; g < group; g++)
                for (int64_t i = 0; i < size; i++) out[g * size + i] /= total[g];
        }
}
