// x W^T + (x A^T) B^T, for a float32 weight that bfloat16 holds exactly: half as much to read.
#include "kernels.h"

constexpr long PANEL = 2 * LANES, MAX_ROWS = REGISTERS * 3 / 8, BLOCK_ROWS = 8 * MAX_ROWS;

struct Panel {
  const uint32_t *weights;  // [depth][LANES], with column j + LANES above column j in each word
  const char *ahead;        // what to fetch meanwhile, `stride` bytes a step
  long stride, depth;
  const float *ups, *bias;  // [rank][PANEL] and [PANEL]
  long rank, inner_row, out_row;
};

// `x` is [depth][rows].
template <int ROWS = MAX_ROWS>
void panel_tile(long rows, const Panel &p, const float *x, const float *inner, float *out) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return panel_tile<ROWS - 1>(rows, p, x, inner, out);
  Floats sums[ROWS][2] = {};
  for (long k = 0; k < p.depth; k++, x += ROWS) {
    __builtin_prefetch(p.ahead + k * p.stride, 0, 2);
    Words pair = *(const Words *)(p.weights + k * LANES);
    Floats low = (Floats)(pair << 16), high = (Floats)(pair & 0xffff0000);
    UNROLL for (int i = 0; i < ROWS; i++)
      sums[i][0] += x[i] * low, sums[i][1] += x[i] * high;
  }
  for (long k = 0; k < p.rank; k++)
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < 2; j++)
        sums[i][j] += inner[i * p.inner_row + k] * at(p.ups + k * PANEL + j * LANES);
  if (p.bias)
    UNROLL for (int i = 0; i < ROWS; i++) sums[i][0] += at(p.bias), sums[i][1] += at(p.bias + LANES);
  UNROLL for (int i = 0; i < ROWS; i++)
    at(out + i * p.out_row) = sums[i][0], at(out + i * p.out_row + LANES) = sums[i][1];
}

extern "C" long lanes() { return LANES; }

// Fills in `x_t`, as [depth][count], and `inner`, which is x A^T.
static void prepare_tile(const Linear &layer, const float *x, long count, float *x_t, float *inner) {
  for (long k = 0; k < layer.depth; k++)
    for (long i = 0; i < count; i++) x_t[k * count + i] = x[i * layer.depth + k];
  multiply({x_t, 1, count}, layer.downs, inner, layer.ranks, count, layer.depth, layer.ranks, 0);
}

static float *scratch(long size) {
  static thread_local Table memory;
  memory.resize(std::max<size_t>(memory.size(), size));
  return memory.data();
}

extern "C" void linear(long threads, const float *x, float *out, long m, const Linear *layer) {
  const long depth = layer->depth, n = layer->columns, ranks = layer->ranks, rank = layer->rank;
  long blocks = round_up(m, BLOCK_ROWS) / BLOCK_ROWS, bytes = depth * LANES * 4;
  // Each thread prepares a lone tile for itself, which is quicker than waiting for another's.
  bool is_lone = m <= MAX_ROWS;
  float *shared = scratch(BLOCK_ROWS * (ranks + depth));
#pragma omp parallel num_threads(threads) if (m * depth * n > 1 << 17)
  for (long block = 0; block < blocks; block++) {
    float *inner = is_lone ? scratch(BLOCK_ROWS * (ranks + depth)) : shared;
    float *x_t = inner + BLOCK_ROWS * ranks;
    long first = m * block / blocks, rows = m * (block + 1) / blocks - first;
    long tiles = round_up(rows, MAX_ROWS) / MAX_ROWS, starts[BLOCK_ROWS / MAX_ROWS + 1];
    for (long tile = 0; tile <= tiles; tile++) starts[tile] = rows * tile / tiles;
    if (is_lone) {
      prepare_tile(*layer, x, m, x_t, inner);
    } else {
#pragma omp for
      for (long tile = 0; tile < tiles; tile++)
        prepare_tile(*layer, x + (first + starts[tile]) * depth, starts[tile + 1] - starts[tile],
                     x_t + starts[tile] * depth, inner + starts[tile] * ranks);
    }
#pragma omp for schedule(static) nowait
    for (long panel = 0; panel < n / PANEL; panel++) {
      const uint32_t *own = layer->weights + panel * depth * LANES;
      const float *own_ups = layer->ups + panel * rank * PANEL;
      const float *bias = layer->bias ? layer->bias + panel * PANEL : nullptr;
      for (long k = 0; k < rank * PANEL; k += 16) __builtin_prefetch(own_ups + k, 0, 2);
      for (long tile = 0; tile < tiles; tile++) {
        long row = first + starts[tile], stride = (LANES * 4 + tiles - 1) / tiles;
        const char *ahead = (const char *)own + bytes + tile * depth * stride;
        panel_tile(starts[tile + 1] - starts[tile],
                   {own, ahead, stride, depth, own_ups, bias, rank, ranks, n},
                   x_t + starts[tile] * depth,
                   inner + starts[tile] * ranks + (rank ? layer->offsets[panel] : 0),
                   out + row * n + panel * PANEL);
      }
    }
    if (block + 1 < blocks) {
#pragma omp barrier
    }
  }
}
