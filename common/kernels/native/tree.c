/* Attention over a token tree, forward and backward, with nothing padded or copied for a branch.

   A query is one token's head. A panel of PANEL adjacent queries that share a kv head lies along the vectors, and meets
   the ancestors of its tokens a block at a time. Scores are [keys, PANEL]. */
#include "vectors.h"

enum { BLOCK = 64 };

/* Queries are [tokens, heads, group, size], and belong to the last slots. Keys are [slots, heads, size]. The last three
   are for the backward pass, in which each thread adds to its part of `sums`: [threads, key or value, slots, heads, size]. */
typedef struct {
    word tokens, slots, heads, group, size, window, *parents, *depths;
    float *y, *log_totals, *query, *key, *value, *gradient, *to_query, *sums;
} Tree;
typedef struct { word slot; uint64_t queries; } Seen;

/* The slots that the queries from `first` on attend to, with a mask of those queries. `found_at` is zeroed scratch. */
static word ancestors(const Tree *tree, word first, word count, Seen *seen, word *found_at) {
    word found = 0, kept = 0, depths[PANEL], deepest = 0;
    EACH(i, count) {
        word node = tree->slots - tree->tokens + (first + i) / tree->group, slot = node, more = 0;
        for (; slot >= 0 && !found_at[slot]; slot = tree->parents[slot]) more++;
        slot = node, found += more;
        EACH(j, more) seen[(found_at[slot] = found - j) - 1] = (Seen){slot, 0}, slot = tree->parents[slot];
        seen[found_at[node] - 1].queries |= 1ull << i;
        depths[i] = tree->depths[node], deepest = depths[i] > deepest ? depths[i] : deepest;
    }
    for (word j = found - 1, parent; j >= 0; j--) /* Parents come first. */
        if ((parent = tree->parents[seen[j].slot]) >= 0) seen[found_at[parent] - 1].queries |= seen[j].queries;
    EACH(j, found) {
        word limit = tree->depths[seen[j].slot] + tree->window;
        found_at[seen[j].slot] = 0;
        if (deepest >= limit) EACH(i, count) seen[j].queries &= ~((uint64_t)(depths[i] >= limit) << i);
        if (seen[j].queries) seen[kept++] = seen[j];
    }
    return kept;
}

/* A query's index among all heads. */
INLINE word row_of(const Tree *tree, word query, word head) {
    return (query / tree->group * tree->heads + head) * tree->group + query % tree->group;
}

/* Rows of x, scaled, as [PANEL, size] and as [size, PANEL]. */
static void take_panel(float *rows, float *columns, const Tree *tree, const float *x, word first, word count, word head,
                       float scale) {
    word size = tree->size;
    memset(rows, 0, 4 * size * PANEL);
    EACH(i, count) {
        const float *from = x + row_of(tree, first + i, head) * size;
        VECTORISED(d, size) rows[i * size + d] = scale * from[d];
    }
    EACH(d, size) EACH(i, PANEL) columns[d * PANEL + i] = rows[i * size + d];
}

static void take_block(float *block, const Tree *tree, const float *x, const Seen *seen, word length, word head) {
    EACH(j, length) for (word d = 0; d < tree->size; d += LANES)
        VEC(block + j * tree->size + d) = VEC(x + (seen[j].slot * tree->heads + head) * tree->size + d);
}

static void add_block(float *x, const Tree *tree, const float *block, const Seen *seen, word length, word head) {
    EACH(j, length) for (word d = 0; d < tree->size; d += LANES)
        VEC(x + (seen[j].slot * tree->heads + head) * tree->size + d) += VEC(block + j * tree->size + d);
}

static void times(float *y, const float *x, const float *w, word rows, word depth, word columns) {
    multiply(memset(y, 0, 4 * rows * columns), (Matrix){x, depth, 1}, w, rows, depth, columns, NULL);
}

static void hide(float (*scores)[PANEL], const Seen *seen, word length) {
    EACH(j, length) if (seen[j].queries != (1ull << PANEL) - 1)
        VECTORISED(i, PANEL) scores[j][i] = seen[j].queries >> i & 1 ? scores[j][i] : -INFINITY;
}

static void forward(const Tree *tree, float scale, word first, word count, word head, const Seen *seen, word found) {
    word size = tree->size;
    float q[size * PANEL] ALIGNED, out[size * PANEL] ALIGNED, block[BLOCK * size] ALIGNED, scores[BLOCK][PANEL] ALIGNED;
    float peak[PANEL], total[PANEL] = {0}, kept[PANEL];
    take_panel(out, q, tree, tree->query, first, count, head, scale);
    memset(out, 0, sizeof out);
    EACH(i, PANEL) peak[i] = -1e30f;
    for (word length; (length = least(found, BLOCK)); seen += length, found -= length) {
        take_block(block, tree, tree->key, seen, length, head);
        times(*scores, block, q, length, size, PANEL);
        hide(scores, seen, length);
        memcpy(kept, peak, sizeof kept);
        EACH(j, length) VECTORISED(i, PANEL) peak[i] = scores[j][i] > peak[i] ? scores[j][i] : peak[i];
        VECTORISED(i, PANEL) total[i] *= kept[i] = decay(kept[i] - peak[i]);
        EACH(j, length) VECTORISED(i, PANEL) total[i] += scores[j][i] = decay(scores[j][i] - peak[i]);
        EACH(d, size) VECTORISED(i, PANEL) out[d * PANEL + i] *= kept[i];
        take_block(block, tree, tree->value, seen, length, head);
        multiply(out, (Matrix){block, 1, size}, *scores, size, length, PANEL, NULL);
    }
    EACH(i, count) {
        word row = row_of(tree, first + i, head);
        tree->log_totals[row] = peak[i] + logf(total[i]);
        EACH(d, size) tree->y[row * size + d] = out[d * PANEL + i] * (1 / total[i]);
    }
}

/* With p the softmax and g the output's gradient, a score's gradient is p * (g.value - g.y). */
static void backward(const Tree *tree, float scale, word first, word count, word head, const Seen *seen, word found) {
    word size = tree->size, area = size * PANEL, whole = tree->slots * tree->heads * size;
    float q_rows[area] ALIGNED, q[area] ALIGNED, g_rows[area] ALIGNED, g[area] ALIGNED, out[area] ALIGNED;
    float keys[BLOCK * size] ALIGNED, block[BLOCK * size] ALIGNED, p[BLOCK][PANEL] ALIGNED, on[BLOCK][PANEL] ALIGNED;
    float log_total[PANEL] = {0}, along[PANEL] = {0}, *sums = tree->sums + 2 * omp_get_thread_num() * whole;
    take_panel(q_rows, q, tree, tree->query, first, count, head, scale);
    take_panel(g_rows, g, tree, tree->gradient, first, count, head, 1);
    memset(out, 0, sizeof out);
    EACH(i, count) {
        word row = row_of(tree, first + i, head);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        EACH(d, size) sum += g_rows[i * size + d] * tree->y[row * size + d];
        log_total[i] = tree->log_totals[row], along[i] = sum;
    }
    for (word length; (length = least(found, BLOCK)); seen += length, found -= length) {
        take_block(keys, tree, tree->key, seen, length, head);
        times(*p, keys, q, length, size, PANEL);
        hide(p, seen, length);
        take_block(block, tree, tree->value, seen, length, head);
        times(*on, block, g, length, size, PANEL);
        EACH(j, length) VECTORISED(i, PANEL) on[j][i] = (on[j][i] - along[i]) * (p[j][i] = decay(p[j][i] - log_total[i]));
        multiply(out, (Matrix){keys, 1, size}, *on, size, length, PANEL, NULL);
        times(block, *on, q_rows, length, PANEL, size);
        add_block(sums, tree, block, seen, length, head);
        times(block, *p, g_rows, length, PANEL, size);
        add_block(sums + whole, tree, block, seen, length, head);
    }
    EACH(i, count) {
        float *to = tree->to_query + row_of(tree, first + i, head) * size;
        EACH(d, size) to[d] = scale * out[d * PANEL + i];
    }
}

void on_tree(word threads, const Tree *tree, double scale) {
#pragma omp parallel num_threads(threads)
    {
        word *found_at = calloc(tree->slots, sizeof *found_at), queries = tree->tokens * tree->group;
        Seen *seen = malloc(tree->slots * sizeof *seen);
#pragma omp for schedule(static, 1)
        for (word first = 0; first < queries; first += PANEL) {
            word count = least(queries - first, PANEL), found = ancestors(tree, first, count, seen, found_at);
            EACH(head, tree->heads) (tree->gradient ? backward : forward)(tree, scale, first, count, head, seen, found);
        }
        free(found_at), free(seen);
    }
}
