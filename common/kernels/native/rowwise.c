/* RMS norm, SwiGLU gate and rotary embedding, each in one pass over memory. ../rowwise.py has the same in torch. */
#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if (rows > 32)") EACH(row, rows)

INLINE float inverse_rms(const float *x, word size, float epsilon) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    EACH(i, size) sum += x[i] * x[i];
    return 1 / sqrtf(sum / size + epsilon);
}

INLINE float sigmoid(float x) {
    float small = decay(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

void norm(word threads, float *y, const float *x, word rows, word size, const float *gain, double epsilon) {
    EACH_ROW {
        const float *in = x + row * size, scale = inverse_rms(in, size, epsilon);
        VECTORISED(i, size) y[row * size + i] = in[i] * scale * gain[i];
    }
}

/* Turns the output's gradient into the input's. Each thread adds the gain's to its own row of `to_gain`. */
void norm_backward(word threads, float *gradient, float *to_gain, const float *x, word rows, word size,
                   const float *gain, double epsilon) {
    EACH_ROW {
        const float *in = x + row * size, scale = inverse_rms(in, size, epsilon);
        float *g = gradient + row * size, *sums = to_gain + omp_get_thread_num() * size, along = 0;
#pragma omp simd reduction(+ : along)
        EACH(i, size) sums[i] += g[i] * in[i] * scale, along += g[i] * in[i] * scale * gain[i];
        along *= scale / size;
        VECTORISED(i, size) g[i] = (g[i] * gain[i] - in[i] * along) * scale;
    }
}

/* Each row of x has `size` gates and then `size` values. */
void gate(word threads, float *y, const float *x, word rows, word size) {
    EACH_ROW VECTORISED(j, size) {
        word i = 2 * row * size + j;
        y[row * size + j] = x[i] * sigmoid(x[i]) * x[i + size];
    }
}

void gate_backward(word threads, float *to_x, const float *gradient, const float *x, word rows, word size) {
    EACH_ROW VECTORISED(j, size) {
        word i = 2 * row * size + j;
        float open = sigmoid(x[i]), g = gradient[row * size + j];
        to_x[i] = g * x[i + size] * open * (1 + x[i] * (1 - open)), to_x[i + size] = g * x[i] * open;
    }
}

/* A token has `heads` heads of `size`, and the next token's are `stride` further. */
void rotate(word threads, float *y, const float *x, word rows, word stride, word heads, word size, const float *cosines,
            const float *sines) {
    EACH_ROW EACH(head, heads) {
        const float *in = x + row * stride + head * size, *c = cosines + row * size, *s = sines + row * size;
        float *out = y + (row * heads + head) * size;
        word half = size / 2;
        VECTORISED(i, half) {
            out[i] = in[i] * c[i] - in[half + i] * s[i];
            out[half + i] = in[half + i] * c[half + i] + in[i] * s[half + i];
        }
    }
}
