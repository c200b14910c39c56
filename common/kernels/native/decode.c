/* Attention for decoding. A block of keys is read from memory once for all the heads that share it, and the
   softmax is computed online, from a running maximum and sum. */
#include "vectors.h"

enum { BLOCK = 32 };
typedef int32_t indices __attribute__((vector_size(4 * LANES)));
#ifdef __clang__
#define __builtin_shuffle(a, b, at) ({ vec y; UNROLLED(k, LANES) y[k] = ((at)[k] < LANES ? a : b)[(at)[k] % LANES]; y; })
#endif

/* q times each of LANES keys, of which `count` exist. */
INLINE vec dots(const float *q, const float *keys, word count, word size) {
    vec sums[LANES] = {0};
    indices even;
    UNROLLED(j, LANES) even[j] = 2 * j;
    for (word i = 0; i < size; i += LANES)
        UNROLLED(j, LANES) sums[j] += VEC(q + i) * VEC(keys + least(j, count - 1) * size + i);
    UNROLLED(level, __builtin_ctz(LANES)) UNROLLED(j, LANES / 2) if (j < LANES / 2 >> level) {
        vec a = sums[2 * j], b = sums[2 * j + 1];
        sums[j] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
    }
    return sums[0];
}

/* Meanwhile it fetches `pace` numbers for each key from `ahead` numbers further on, of keys and of values. */
static void absorb(float *out, float *peak, float *total, const float *q, const float *keys, const float *values,
                   word length, word size, float scale, word ahead, word pace) {
    float scores[BLOCK] ALIGNED, top = *peak, sum = 0;
    word whole = length / LANES * LANES, i = 0;
    for (word j = 0; j < whole; j += LANES) VEC(scores + j) = scale * dots(q, keys + j * size, LANES, size);
    if (whole < length) VEC(scores + whole) = scale * dots(q, keys + whole * size, length - whole, size);
#pragma omp simd reduction(max : top)
    EACH(j, length) top = scores[j] > top ? scores[j] : top;
#pragma omp simd reduction(+ : sum)
    EACH(j, length) sum += scores[j] = decay(scores[j] - top);
    float kept = decay(*peak - top);
    *peak = top, *total = *total * kept + sum;
#define COLUMNS(wide) \
    for (; i + wide * LANES <= size; i += wide * LANES) { \
        vec sums[wide]; \
        UNROLLED(u, wide) sums[u] = kept * VEC(out + i + u * LANES); \
        EACH(j, length) UNROLLED(u, wide) { \
            __builtin_prefetch((u % 2 ? keys : values) + ahead + j * pace + i / 2 + u / 2 * LANES); \
            sums[u] += scores[j] * VEC(values + j * size + i + u * LANES); \
        } \
        UNROLLED(u, wide) VEC(out + i + u * LANES) = sums[u]; \
    }
    COLUMNS(4) COLUMNS(1)
}

/* One new token for each sequence. Its key and value are written where the last store's span ends. */
void attend(word threads, float *y, const float *query, const float *key, const float *value, word value_stride,
            word sequences, word heads, word group, word size, const Store *stores, word count, double scale) {
#pragma omp parallel for collapse(2) num_threads(threads)
    EACH(head, heads) EACH(sequence, sequences) {
        word offset = (sequence * heads + head) * size, pace = size / group;
        float peak[group], total[group], *out = memset(y + offset * group, 0, 4 * group * size);
        EACH(g, group) peak[g] = -INFINITY, total[g] = 0;
        EACH(number, count) {
            const Store store = stores[number];
            const word *span = store.spans + 3 * sequence, base = (span[0] * heads + head) * store.room * size;
            float *keys = store.keys + base, *values = store.values + base;
            if (number == count - 1) {
                memcpy(keys + (span[2] - 1) * size, key + offset, 4 * size);
                memcpy(values + (span[2] - 1) * size, value + sequence * value_stride + head * size, 4 * size);
            }
            for (word start = span[1]; start < span[2]; start += BLOCK) EACH(g, group)
                absorb(out + g * size, peak + g, total + g, query + offset * group + g * size, keys + start * size,
                       values + start * size, least(span[2] - start, BLOCK), size, scale,
                       BLOCK * (size + g * pace), pace);
        }
        EACH(g, group) VECTORISED(i, size) out[g * size + i] /= total[g];
    }
}
