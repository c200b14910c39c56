/* Products with bfloat16 weights, in blocks of 32 x 32 x 32, on AMX or AVX-512. Inputs and results are float32. */
#include "vectors.h"

#if defined(__AVX512BF16__) && defined(__linux__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SIDE = 32, BLOCK = SIDE * SIDE, HALF = BLOCK / 2, STRIP = 256, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

/* A row of x's blocks times a column of w's. `multiply_blocks` adds up two of them, for at least `rows` rows. */
typedef struct { const uint16_t *x, *w; word blocks; } Term;

#ifdef __AMX_BF16__
word has_tiles(void) { return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA); }

INLINE void begin(void) {
    static const uint8_t shapes[64] = {1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0,
                                       [48] = 16, 16, 16, 16, 16, 16, 16, 16};
    _tile_loadconfig(shapes);
}

INLINE void end(void) { _tile_release(); }

INLINE void multiply_blocks(float sums[SIDE][SIDE], const Term terms[2], word rows, int fetch) {
    __asm__ volatile("" ::: "memory"); /* GCC does not know that loading a tile reads memory. */
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    EACH(term, 2) EACH(block, terms[term].blocks) {
        const uint16_t *x = terms[term].x + block * BLOCK, *w = terms[term].w + block * BLOCK;
        if (fetch) UNROLLED(line, SIDE) __builtin_prefetch(w + 4 * BLOCK + line * SIDE, 0, 2);
        _tile_loadd(4, x, 64); _tile_loadd(6, w, 64); _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, w + HALF, 64); _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, x + HALF, 64); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums[0], 4 * SIDE); _tile_stored(1, sums[0] + 16, 4 * SIDE);
    _tile_stored(2, sums[16], 4 * SIDE); _tile_stored(3, sums[16] + 16, 4 * SIDE);
}
#else
word has_tiles(void) { return 1; }
INLINE void begin(void) {}
INLINE void end(void) {}

/* Each pass over the weights fetches its share of the column that comes next. */
INLINE void multiply_blocks(float sums[SIDE][SIDE], const Term terms[2], word rows, int fetch) {
    typedef int32_t pair __attribute__((may_alias));
    const uint16_t *ahead = terms[0].w + fetch * terms[0].blocks * BLOCK;
    word pace = fetch * 2 * SIDE / ((rows + ROWS - 1) / ROWS);
    for (word first = 0; first < rows; first += ROWS) {
        __m512 local[ROWS][2] = {0};
        EACH(term, 2) EACH(block, terms[term].blocks) {
            const pair *x = (const pair *)(terms[term].x + block * BLOCK + first * SIDE);
            const uint16_t *w = terms[term].w + block * BLOCK;
            for (word i = 0; i < SIDE / 2; i++, ahead += pace) {
                UNROLLED(line, 2) __builtin_prefetch(ahead + line * SIDE, 0, 2);
                UNROLLED(row, ROWS) UNROLLED(j, 2)
                    local[row][j] = _mm512_dpbf16_ps(local[row][j], (__m512bh)_mm512_set1_epi32(x[row * SIDE / 2 + i]),
                                                   (__m512bh)_mm512_loadu_si512(w + j * HALF + i * SIDE));
            }
        }
        UNROLLED(row, ROWS) UNROLLED(j, 2) VEC(sums[first + row] + 16 * j) = local[row][j];
    }
}
#endif

/* `rows` rows of x, as one block for each 32 columns. Further rows are zero. */
static void round_rows(uint16_t *to, const float *x, word rows, word width) {
    EACH(row, SIDE) EACH(block, width / SIDE) {
        const float *at = x + row * width + block * SIDE;
        __m512i both = row < rows ? (__m512i)_mm512_cvtne2ps_pbh(VEC(at + 16), VEC(at)) : _mm512_setzero_si512();
        _mm512_store_si512(to + block * BLOCK + row * SIDE, both);
    }
}

/* The adapter's low-rank product is appended to x, so that both of the layer's terms fall into one sum. */
void tile_product(word threads, float *y, const float *x, word rows, const Linear *linear) {
    word inputs = linear->inputs, outputs = linear->outputs, rank = linear->rank, depth = inputs + rank;
    uint16_t *rounded = aligned_alloc(64, 2 * STRIP * depth);
#pragma omp parallel num_threads(threads)
    {
        float sums[SIDE][SIDE] ALIGNED;
        begin();
        for (word first = 0; first < rows; first += STRIP) {
            word count = least(rows - first, STRIP);
#pragma omp for
            for (word row = 0; row < count; row += SIDE) {
                word height = least(count - row, SIDE);
                uint16_t *part = rounded + row * depth;
                round_rows(part, x + (first + row) * inputs, height, inputs);
                for (word column = 0; column < rank; column += SIDE) {
                    multiply_blocks(sums, (Term[2]){{part, linear->a + column * inputs, inputs / SIDE}}, height, !row);
                    round_rows(part + (inputs + column) * SIDE, *sums, height, SIDE);
                }
            }
#pragma omp for
            for (word column = 0; column < outputs; column += SIDE)
                for (word row = 0; row < count; row += SIDE) {
                    word height = least(count - row, SIDE), width = least(outputs - column, SIDE);
                    float *to = y + (first + row) * outputs + column;
                    const uint16_t *part = rounded + row * depth;
                    Term terms[2] = {{part, (const uint16_t *)linear->weights + column * inputs, inputs / SIDE},
                                     {part + inputs * SIDE, linear->b + column * rank, rank / SIDE}};
                    multiply_blocks(sums, terms, height, !row);
                    EACH(i, height) VECTORISED(j, width) to[i * outputs + j] = sums[i][j] + linear->bias[column + j];
                }
        }
        end();
    }
    free(rounded);
}
#else
word has_tiles(void) { return 0; }
void tile_product(word threads, float *y, const float *x, word rows, const Linear *linear) { abort(); }
#endif
