/* A decoding step multiplies a few rows by every weight. A matrix library first waits for a block of weights and then
   computes with it; here the next block is fetched during the arithmetic, so a step costs little more than the reading. */
#include "vectors.h"

enum { DEPTH = 48, CHUNK = 64 };
typedef volatile uint32_t bits __attribute__((vector_size(4 * LANES), aligned(2), may_alias)); /* Loaded only once. */
word panel(void) { return PANEL; }

INLINE void tile(const int rows, const int wide, const int paired, float *sums, Matrix x, const float *w, word depth,
                 word columns, const float *ahead, word pace) {
    vec local[ROWS][3], held[3];
    UNROLLED(row, rows) UNROLLED(j, wide) local[row][j] = VEC(sums + row * columns + j * LANES);
    for (word i = 0; i < depth; i++, w += columns, x.at += x.across << paired, ahead += pace) {
        UNROLLED(line, (wide * LANES + 15) / 16) __builtin_prefetch(ahead + 16 * line);
        UNROLLED(half, 1 + paired) { /* A shift widens a word's first bfloat16. */
            UNROLLED(j, wide) held[j] = (vec)(*(bits *)((char *)(w + j * LANES) + 2 * half) << 16 * paired);
            UNROLLED(row, rows) UNROLLED(j, wide) local[row][j] += x.at[row * x.down + half] * held[j];
        }
    }
    UNROLLED(row, rows) UNROLLED(j, wide) VEC(sums + row * columns + j * LANES) = local[row][j];
}

void multiply(float *sums, Matrix x, const float *w, word rows, word depth, word columns, const float *ahead) {
    word pace = ahead ? columns / ((rows + ROWS - 1) / ROWS) : 0;
    for (word column = 0, wide; column < columns; column += wide * LANES) {
        word left = (columns - column) / LANES, row = 0;
        wide = left % 3 ? least(left, 2) : 3;
#define TILES(height, width, pairs) \
    for (; wide == width && x.paired == pairs && row + height <= rows; row += height) \
    tile(height, width, pairs, sums + row * columns + column, (Matrix){x.at + row * x.down, x.down, x.across}, \
         w + column, depth, columns, ahead ? ahead + row / ROWS * depth * pace : w, pace)
        TILES(ROWS, 3, 1); TILES(4, 3, 1); TILES(2, 3, 1); TILES(1, 3, 1);
        TILES(ROWS, 3, 0); TILES(4, 3, 0); TILES(2, 3, 0); TILES(1, 3, 0);
        TILES(ROWS, 2, 0); TILES(1, 2, 0); TILES(ROWS, 1, 0); TILES(1, 1, 0);
    }
}

/* y = x * W + (x * A) * B + bias, with A as [inputs, rank], and W and B as [panels, inputs, PANEL]. Rows do not affect each other. */
void product(word threads, float *y, const float *x, word rows, const Linear *linear) {
    if (linear->tiles) return tile_product(threads, y, x, rows, linear);
    word inputs = linear->inputs, outputs = linear->outputs, rank = linear->rank, paired = linear->paired;
    float *low = calloc(rows * rank, 4), *a = (float *)linear->a;
#pragma omp parallel for num_threads(threads) if (rank && rows > ROWS)
    for (word row = 0; row < (rank ? rows : 0); row += ROWS)
        multiply(low + row * rank, (Matrix){x + row * inputs, inputs, 1}, a, least(rows - row, ROWS), inputs, rank, a + DEPTH * PANEL);
#pragma omp parallel for collapse(2) num_threads(threads)
    for (word first = 0; first < rows; first += CHUNK)
        for (word column = 0; column < outputs; column += PANEL) {
            word count = least(rows - first, CHUNK), width = least(outputs - column, PANEL), depth = inputs >> paired;
            const float *w = (const float *)linear->weights + column * depth, *b = (const float *)linear->b + column * rank;
            float sums[CHUNK][PANEL] ALIGNED;
            EACH(row, count) memcpy(sums[row], linear->bias + column, sizeof *sums);
            for (word start = 0, step; (step = least(depth - start, DEPTH)); start += step, w += step * PANEL)
                multiply(*sums, (Matrix){x + first * inputs + (start << paired), inputs, 1, paired}, w, count, step, PANEL,
                         w + step * PANEL);
            if (rank) multiply(*sums, (Matrix){low + first * rank, rank, 1}, b, count, rank, PANEL, b + rank * PANEL);
            EACH(row, count) VECTORISED(j, width) y[(first + row) * outputs + column + j] = sums[row][j];
        }
    free(low);
}
