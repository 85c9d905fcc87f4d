// x W^T + (x A^T) B^T, for a float32 weight that bfloat16 holds exactly: half as much to read.
#include "vectors.h"

constexpr long PANEL = 2 * LANES, MAX_ROWS = REGISTERS * 3 / 8, BLOCK_ROWS = 8 * MAX_ROWS;

struct Panel {
  const uint32_t *weights;  // [depth][LANES], with column j + LANES above column j in each word
  const char *ahead;        // what to fetch meanwhile, `stride` bytes a step
  long stride, depth;
  const float *ups;  // [rank][PANEL]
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
  UNROLL for (int i = 0; i < ROWS; i++)
    at(out + i * p.out_row) = sums[i][0], at(out + i * p.out_row + LANES) = sums[i][1];
}

extern "C" long lanes() { return LANES; }

// `inner` is x A^T, as [m][ranks]. It is filled in here if `downs`, [depth][ranks], is given.
// A panel's adapter reads `rank` of its columns, from `offsets[panel]`.
extern "C" void linear(long threads, const float *x, float *out, long m, long depth, long n,
                       const uint32_t *weights, float *inner, const float *downs, long ranks,
                       const float *ups, long rank, const long *offsets) {
  static thread_local std::vector<float> memory;
  memory.resize(std::max<size_t>(memory.size(), BLOCK_ROWS * depth));
  float *x_t = memory.data();
  long blocks = round_up(m, BLOCK_ROWS) / BLOCK_ROWS, bytes = depth * LANES * 4;
#pragma omp parallel num_threads(threads) if (m * depth * n > 1 << 17)
  for (long block = 0; block < blocks; block++) {
    long first = m * block / blocks, rows = m * (block + 1) / blocks - first;
    long tiles = round_up(rows, MAX_ROWS) / MAX_ROWS, starts[BLOCK_ROWS / MAX_ROWS + 1];
    for (long tile = 0; tile <= tiles; tile++) starts[tile] = rows * tile / tiles;
#pragma omp for
    for (long tile = 0; tile < tiles; tile++) {
      long row = first + starts[tile], count = starts[tile + 1] - starts[tile];
      float *own = x_t + starts[tile] * depth;
      for (long k = 0; k < depth; k++)
        for (long i = 0; i < count; i++) own[k * count + i] = x[(row + i) * depth + k];
      if (downs)
        multiply({own, 1, count}, downs, inner + row * ranks, ranks, count, depth, ranks, 0);
    }
#pragma omp for schedule(static)
    for (long panel = 0; panel < n / PANEL; panel++) {
      const uint32_t *own = weights + panel * depth * LANES;
      const float *own_ups = ups + panel * rank * PANEL;
      for (long k = 0; k < rank * PANEL; k += 16) __builtin_prefetch(own_ups + k, 0, 2);
      for (long tile = 0; tile < tiles; tile++) {
        long row = first + starts[tile], stride = (LANES * 4 + tiles - 1) / tiles;
        const char *ahead = (const char *)own + bytes + tile * depth * stride;
        panel_tile(starts[tile + 1] - starts[tile],
                   {own, ahead, stride, depth, own_ups, rank, ranks, n},
                   x_t + starts[tile] * depth, inner + row * ranks + (rank ? offsets[panel] : 0),
                   out + row * n + panel * PANEL);
      }
    }
  }
}
