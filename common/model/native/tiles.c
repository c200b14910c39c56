/* Products with bfloat16 weights on Intel's AMX, in blocks of 32 x 32 x 32. Inputs and results are float32. */
#include "vectors.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SIDE = 32, BLOCK = SIDE * SIDE, HALF = BLOCK / 2, STRIP = 256, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

word has_tiles(void) { return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA); }

/* `rows` rows of x, as one block for each 32 columns. Further rows are zero. */
static void round_rows(uint16_t *to, const float *x, word rows, word width) {
    EACH(row, SIDE) EACH(block, width / SIDE) {
        const float *at = x + row * width + block * SIDE;
        __m512i both = row < rows ? (__m512i)_mm512_cvtne2ps_pbh(VEC(at + 16), VEC(at)) : _mm512_setzero_si512();
        _mm512_store_si512(to + block * BLOCK + row * SIDE, both);
    }
}

INLINE void accumulate(const uint16_t *x, const uint16_t *w, word blocks, int fetch) {
    for (; blocks--; x += BLOCK, w += BLOCK) {
        if (fetch) UNROLLED(line, SIDE) __builtin_prefetch(w + 4 * BLOCK + line * SIDE, 0, 2);
        _tile_loadd(4, x, 64); _tile_loadd(6, w, 64); _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, w + HALF, 64); _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, x + HALF, 64); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
    }
}

INLINE void clear(void) {
    __asm__ volatile("" ::: "memory"); /* GCC does not know that loading a tile reads memory. */
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
}

INLINE void store(float *y, word stride) {
    _tile_stored(0, y, 4 * stride); _tile_stored(1, y + 16, 4 * stride);
    _tile_stored(2, y + 16 * stride, 4 * stride); _tile_stored(3, y + 16 * stride + 16, 4 * stride);
}

/* The adapter's narrow product is appended to x, so that both of the layer's terms fall into one sum. */
void tile_product(word threads, float *y, const float *x, word rows, const Linear *own) {
    static const uint8_t shapes[64] = {1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0,
                                       [48] = 16, 16, 16, 16, 16, 16, 16, 16};
    word inputs = own->inputs, outputs = own->outputs, depth = inputs + own->rank;
    uint16_t *rounded = aligned_alloc(64, 2 * STRIP * depth);
#pragma omp parallel num_threads(threads)
    {
        float sums[SIDE][SIDE] ALIGNED;
        _tile_loadconfig(shapes);
        for (word first = 0; first < rows; first += STRIP) {
            word count = least(rows - first, STRIP);
#pragma omp for
            for (word row = 0; row < count; row += SIDE) {
                uint16_t *part = rounded + row * depth;
                round_rows(part, x + (first + row) * inputs, count - row, inputs);
                for (word column = 0; column < own->rank; column += SIDE) {
                    clear();
                    accumulate(part, own->a + column * inputs, inputs / SIDE, !row);
                    store(*sums, SIDE);
                    round_rows(part + (inputs + column) * SIDE, *sums, SIDE, SIDE);
                }
            }
#pragma omp for
            for (word column = 0; column < outputs; column += SIDE)
                for (word row = 0; row < count; row += SIDE) {
                    word height = least(count - row, SIDE), width = least(outputs - column, SIDE);
                    float *to = y + (first + row) * outputs + column;
                    clear();
                    accumulate(rounded + row * depth, (uint16_t *)own->weights + column * inputs, inputs / SIDE, !row);
                    accumulate(rounded + row * depth + inputs * SIDE, own->b + column * own->rank, own->rank / SIDE, !row);
                    store(*sums, SIDE);
                    if (width == SIDE) EACH(i, height) UNROLLED(j, 2) VEC(to + i * outputs + 16 * j) = VEC(sums[i] + 16 * j);
                    else EACH(i, height) EACH(j, width) to[i * outputs + j] = sums[i][j];
                    if (own->bias) EACH(i, height) VECTORISED(j, width) to[i * outputs + j] += own->bias[column + j];
                }
        }
        _tile_release();
    }
    free(rounded);
}
#else
word has_tiles(void) { return 0; }
void tile_product(word threads, float *y, const float *x, word rows, const Linear *own) { abort(); }
#endif
