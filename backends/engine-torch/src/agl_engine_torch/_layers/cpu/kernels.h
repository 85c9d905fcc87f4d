// The kernels that decoder.cpp chains, and the structures that Python fills in for them.
#pragma once
#include "vectors.h"

// A panel's adapter reads `rank` of the columns of x A^T, from `offsets[panel]`.
struct Linear {
  long depth, columns;
  const uint32_t *weights;
  const float *bias;
  const float *downs;  // every A, as [depth][ranks]. Null without an adapter.
  long ranks;
  const float *ups;
  long rank;
  const long *offsets;
};

// A decoding step's tables, as decode_step.py writes them: queries, then writes, then cells.
struct Query {
  long token, position, slot, block, rank;
};
struct Write {
  long query, block, row, column;
};
struct Cell {
  long query, row;
};
struct Step {
  const Query *queries;
  long query_count, write_count, blocks, block_queries, columns;
  const bool *visible;
  const long *positions;
  long capacity;
};

extern "C" {
void linear(long threads, const float *x, float *out, long m, const Linear *layer);
void rms_norm(long threads, const float *x, const float *gradient, float *out, long rows,
              long width, const float *weight, double epsilon);
void apply_rope(long threads, const float *x, long x_row, float *out, long rows, long heads,
                long width, const float *cos, const float *signed_sin, double direction);
void silu_and_mul(long threads, const float *x, const float *gradient, float *out, long rows,
                  long width);
void decode(long threads, const Step *step, long heads, long key_heads, long width, long window,
            double scale, float *q, long q_row, float *k, long k_row, float *v, long v_row,
            float *cache, float *stored, float *output);
}
