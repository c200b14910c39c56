/* A decoding step multiplies a few rows by every weight. A matrix library first waits for a block of weights and then
   computes with it; here the next block is fetched during the arithmetic, so a step costs little more than the reading. */
#include "vectors.h"

enum { DEPTH = 96, CHUNK = 64 };

word panel(void) { return PANEL; }

INLINE void tile(const int rows, const int wide, float *sums, Matrix x, const float *w, word depth, word columns,
                 const float *ahead, word pace) {
    vec local[ROWS][3];
    UNROLLED(row, rows) UNROLLED(j, wide) local[row][j] = VEC(sums + row * columns + j * LANES);
    for (word i = 0; i < depth; i++, w += columns, x.at += x.across, ahead += pace) {
        UNROLLED(line, (wide * LANES + 15) / 16) __builtin_prefetch(ahead + 16 * line, 0, 2);
        UNROLLED(row, rows) UNROLLED(j, wide) local[row][j] += x.at[row * x.down] * VEC(w + j * LANES);
    }
    UNROLLED(row, rows) UNROLLED(j, wide) VEC(sums + row * columns + j * LANES) = local[row][j];
}

void multiply(float *sums, Matrix x, const float *w, word rows, word depth, word columns, const float *ahead) {
    word pace = ahead ? columns / ((rows + ROWS - 1) / ROWS) : 0;
    for (word column = 0, wide; column < columns; column += wide * LANES) {
        word left = (columns - column) / LANES, row = 0;
        wide = left % 3 ? least(left, 2) : 3;
#define TILES(height, width) \
    for (; wide == width && row + height <= rows; row += height) \
    tile(height, width, sums + row * columns + column, (Matrix){x.at + row * x.down, x.down, x.across}, w + column, \
         depth, columns, ahead ? ahead + row / ROWS * depth * pace : w, pace)
        TILES(ROWS, 3); TILES(4, 3); TILES(2, 3); TILES(1, 3);
        TILES(ROWS, 2); TILES(1, 2);
        TILES(ROWS, 1); TILES(1, 1);
    }
}

/* y = x * W + bias, with W as [panels, inputs, PANEL]. A row's result does not depend on the other rows. */
void product(word threads, float *y, const float *x, word rows, const Linear *linear) {
    if (linear->tiles) return tile_product(threads, y, x, rows, linear);
    const float *weights = linear->weights, *bias = linear->bias;
    word inputs = linear->inputs, outputs = linear->outputs;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (word first = 0; first < rows; first += CHUNK)
        for (word column = 0; column < outputs; column += PANEL) {
            word count = least(rows - first, CHUNK), width = least(outputs - column, PANEL);
            float sums[CHUNK][PANEL] ALIGNED;
            memset(sums, 0, count * sizeof *sums);
            for (word start = 0; start < inputs; start += DEPTH) {
                const float *block = weights + column * inputs + start * PANEL;
                Matrix part = {x + first * inputs + start, inputs, 1};
                multiply(*sums, part, block, count, least(inputs - start, DEPTH), PANEL, block + DEPTH * PANEL);
            }
            EACH(row, count) VECTORISED(j, width) y[(first + row) * outputs + column + j] = sums[row][j];
            if (bias) EACH(row, count) VECTORISED(j, width) y[(first + row) * outputs + column + j] += bias[column + j];
        }
}
