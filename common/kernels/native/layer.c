/* One decoding step of a whole layer of the Llama and Qwen families. Calls from Python would take as long as it does. */
#include "vectors.h"

/* The linear layers are those of the query, key and value together; the output; the gate and up together; and down. */
typedef struct {
    const Linear *linears[4];
    const float *gains[2], *head_gains[2];
    word width, inner, heads, group, size;
} Layer;

/* It updates x in place. The outputs of the four linear layers are left in `products`. `gain` scales both residual branches. */
void layer(word threads, float *x, word rows, const Layer *spec, float *const *products,
           const float *cosines, const float *sines, const Store *stores, word count, double epsilon, double scale, double gain) {
    word width = spec->width, inner = spec->inner, size = spec->size, heads[] = {spec->heads * spec->group, spec->heads};
    word queries = heads[0] * size, keys = heads[1] * size, stride = queries + 2 * keys;
    float *rotated = malloc(4 * rows * (2 * queries + keys + width + inner)), *spare = rotated + rows * (queries + keys);
    norm(threads, spare, x, rows, width, spec->gains[0], epsilon);
    product(threads, products[0], spare, rows, spec->linears[0]);
    EACH(i, 2) {
        const float *part = products[0] + i * queries, *gains = spec->head_gains[i];
        word across = heads[i] * size;
        if (gains) EACH(row, rows) norm(1, spare + row * across, part + row * stride, heads[i], size, gains, epsilon);
        rotate(threads, rotated + i * rows * queries, gains ? spare : part, rows, gains ? across : stride, heads[i], size,
               cosines, sines);
    }
    attend(threads, spare, rotated, rotated + rows * queries, products[0] + queries + keys, stride, rows, spec->heads,
           spec->group, size, stores, count, scale);
    product(threads, products[1], spare, rows, spec->linears[1]);
    VECTORISED(i, rows * width) x[i] += (float)gain * products[1][i];
    norm(threads, spare, x, rows, width, spec->gains[1], epsilon);
    product(threads, products[2], spare, rows, spec->linears[2]);
    gate(threads, spare, products[2], rows, inner);
    product(threads, products[3], spare, rows, spec->linears[3]);
    VECTORISED(i, rows * width) x[i] += (float)gain * products[3][i];
    free(rotated);
}
