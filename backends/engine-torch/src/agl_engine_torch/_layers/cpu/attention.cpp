// Flash attention over a prefix tree. Each SIMD lane holds one query, so keys are read in place.
#include <utility>

#include "kernels.h"

constexpr long CHUNK = 48;
constexpr float MASKED = -1e30f;

struct Heads {  // [token][head][width]
  float *data;
  long token, head;
  float *of(long t, long h) const { return data + t * token + h * head; }
};

// Up to 32 tokens' queries, of all the heads that share one key head. Lane = token * group + head.
struct Tile {
  std::vector<long> tokens;
  std::vector<uint32_t> seen;  // for each key, a bit for each of the tokens that sees it
  long first_head, group, width;

  long used() const { return tokens.size() * group; }
  long lanes() const { return round_up(used(), LANES); }
  float *of(Heads heads, long lane) const {
    return heads.of(tokens[lane / group], first_head + lane % group);
  }
  std::vector<uint32_t> bits() const {
    std::vector<uint32_t> bits(lanes());
    for (long lane = 0; lane < used(); lane++) bits[lane] = 1u << lane / group;
    return bits;
  }
  // [lane][width], or [width][lane] if `transposed`.
  Table gather(Heads heads, float scale, bool transposed) const {
    long n = lanes(), lane_step = transposed ? 1 : width, step = transposed ? n : 1;
    Table table(n * width);
    for (long lane = 0; lane < used(); lane++) {
      const float *own = of(heads, lane);
      for (long i = 0; i < width; i++) table[lane * lane_step + i * step] = own[i] * scale;
    }
    return table;
  }
  void scatter(const Table &transposed, Heads heads, long lane, float scale) const {
    float *own = of(heads, lane);
    for (long i = 0, n = lanes(); i < width; i++) own[i] = transposed[i * n + lane] * scale;
  }
  template <typename Work>
  void each_chunk(Work work) const {
    for (long start = 0, keys = seen.size(); start < keys;) {
      if (!seen[start] && ++start) continue;
      long count = std::min(CHUNK, keys - start);
      while (!seen[start + count - 1]) count--;
      work(start, count);
      start += count;
    }
  }
};

static Floats masked(Floats scores, uint32_t seen, const uint32_t *bits) {
  return (*(const Words *)bits & seen) != 0 ? scores : all(MASKED);
}

static void forward(const Tile &tile, Heads query, const float *keys, long key_row,
                    const float *values, long value_row, Heads out, Heads lse, float scale) {
  long n = tile.lanes(), width = tile.width;
  auto bits = tile.bits();
  auto queries = tile.gather(query, scale, true);
  Table scores(CHUNK * n), sums(width * n), highest(n, MASKED / 2), totals(n);
  tile.each_chunk([&](long start, long count) {
    multiply({keys + start * key_row, key_row, 1}, &queries[0], &scores[0], n, count, width, n, 0);
    for (long lane = 0; lane < n; lane += LANES) {
      Floats high = at(&highest[lane]);
      for (long k = 0; k < count; k++) {
        Floats &score = at(&scores[k * n + lane]);
        score = masked(score, tile.seen[start + k], &bits[lane]);
        high = score > high ? score : high;
      }
      Floats kept = exponential(at(&highest[lane]) - high), total = at(&totals[lane]) * kept;
      for (long k = 0; k < count; k++) {
        total += at(&scores[k * n + lane]) = exponential(at(&scores[k * n + lane]) - high);
        for (long i = lane; i < width; i += n) {
          __builtin_prefetch(keys + (start + count + k) * key_row + i, 0, 2);
          __builtin_prefetch(values + (start + count + k) * value_row + i, 0, 2);
        }
      }
      for (long i = 0; i < width; i++) at(&sums[i * n + lane]) *= kept;
      at(&highest[lane]) = high, at(&totals[lane]) = total;
    }
    multiply({values + start * value_row, 1, value_row}, &scores[0], &sums[0], n, width, count, n,
             1);
  });
  for (long lane = 0; lane < tile.used(); lane++) {
    tile.scatter(sums, out, lane, totals[lane] ? 1 / totals[lane] : 0);
    *tile.of(lse, lane) = totals[lane] ? highest[lane] + std::log(totals[lane]) : MASKED;
  }
}

// Continues `forward` over the keys that only one token sees, where most lanes would be idle.
// `pairs` holds each key and then its value. The other pointers are to the token's first head.
static void add_own_keys(const std::vector<long> &columns, const float *pairs, const float *query,
                         float *out, const float *lse, long group, long width, float scale) {
  Table scores(group * CHUNK), values(CHUNK * width), totals(group, 1);
  Table highest(lse, lse + group);
  for (size_t start = 0; start < columns.size(); start += CHUNK) {
    long count = std::min<long>(CHUNK, columns.size() - start);
    std::fill(scores.begin(), scores.end(), MASKED);
    for (long j = 0; j < count; j++) {
      const float *key = pairs + columns[start + j] * 2 * width;
      const float *ahead = pairs + columns[std::min(start + j + 6, columns.size() - 1)] * 2 * width;
      for (long i = 0; i < 2 * width; i += 16) __builtin_prefetch(ahead + i);
      for (long i = 0; i < width; i += LANES) at(&values[j * width + i]) = at(key + width + i);
      for (long h = 0; h < group; h++) {
        Floats sums = {};
        for (long i = 0; i < width; i += LANES) sums += at(query + h * width + i) * at(key + i);
        scores[h * CHUNK + j] = total(sums) * scale;
      }
    }
    for (long h = 0; h < group; h++) {
      float *own = &scores[h * CHUNK];
      float high = std::max(highest[h], *std::max_element(own, own + count));
      float kept = exponential(all(highest[h] - high))[0];
      Floats sums = {};
      for (long j = 0; j < CHUNK; j += LANES) sums += at(own + j) = exponential(at(own + j) - high);
      for (long i = 0; i < width; i += LANES) at(out + h * width + i) *= kept;
      highest[h] = high, totals[h] = totals[h] * kept + total(sums);
    }
    multiply({&scores[0], CHUNK, 1}, &values[0], out, width, group, count, width, 1);
  }
  for (long i = 0; i < group * width; i += LANES) at(out + i) /= totals[i / width];
}

// The table of tree_layout.py: query i sees key j if first[j] <= i < end[j], within the window.
struct Tree {
  const long *table;
  long queries, keys, heads, key_heads, width, window;

  long tile_tokens() const { return heads > 2 * key_heads ? 16 : 32; }
  long tiles() const { return round_up(queries, tile_tokens()) / tile_tokens(); }
  Tile tile(long number, long key_head) const {
    const long *first = table, *end = table + keys, *positions = table + 2 * keys;
    long start = number * tile_tokens(), count = std::min(tile_tokens(), queries - start);
    long cached = keys - queries, group = heads / key_heads;
    Tile tile{{}, std::vector<uint32_t>(cached + start + count), key_head * group, group, width};
    for (long i = 0; i < count; i++) tile.tokens.push_back(start + i);
    auto below = [&](long query) { return (1ull << std::clamp(query - start, 0L, count)) - 1; };
    for (long j = 0; j < cached + start + count; j++) {
      tile.seen[j] = below(end[j]) & ~below(first[j]);
      for (long i = 0; window && tile.seen[j] && i < count; i++)
        if (positions[cached + start + i] - positions[j] >= window) tile.seen[j] &= ~(1u << i);
    }
    return tile;
  }
};

#define TREE_PARAMETERS                                                                            \
  long threads, const long *table, long queries, long keys, long heads, long key_heads,            \
      long width, long window, double scale, float *q, long q_row, float *k, long k_row, float *v, \
      long v_row, float *output, float *lses
#define TREE_VIEWS                                                  \
  Tree tree{table, queries, keys, heads, key_heads, width, window}; \
  Heads query{q, q_row, width}, out{output, heads * width, width}, lse{lses, heads, 1}

extern "C" void tree_forward(TREE_PARAMETERS) {
  TREE_VIEWS;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic) if (queries > 32)
  for (long h = 0; h < key_heads; h++)
    for (long number = 0; number < tree.tiles(); number++)
      forward(tree.tile(number, h), query, k + h * width, k_row, v + h * width, v_row, out, lse,
              scale);
}

// Each stripe of tiles adds to its own [key head][key][width] of `grad_k` and `grad_v`.
extern "C" void tree_backward(TREE_PARAMETERS, float *grad_output, float *grad_q, float *grad_k,
                              float *grad_v, long stripes) {
  TREE_VIEWS;
  Heads gradient{grad_output, out.token, width}, grad_query{grad_q, out.token, width};
#pragma omp parallel for num_threads(threads) collapse(2) if (queries > 32)
  for (long stripe = 0; stripe < stripes; stripe++)
    for (long h = 0; h < key_heads; h++)
      for (long number = stripe; number < tree.tiles(); number += stripes) {
        Tile tile = tree.tile(number, h);
        long n = tile.lanes(), used = tile.used();
        auto bits = tile.bits();
        auto q_rows = tile.gather(query, scale, false), q_t = tile.gather(query, scale, true);
        auto g_rows = tile.gather(gradient, 1, false), g_t = tile.gather(gradient, 1, true);
        auto out_t = tile.gather(out, 1, true);
        Table weights(CHUNK * n), d_scores(CHUNK * n), sums(width * n), delta(n), own_lse(n);
        for (long lane = 0; lane < used; lane++) own_lse[lane] = *tile.of(lse, lane);
        for (long i = 0; i < width * n; i += LANES)
          at(&delta[i % n]) += at(&g_t[i]) * at(&out_t[i]);
        tile.each_chunk([&](long start, long count) {
          const float *own_k = k + start * k_row + h * width,
                      *own_v = v + start * v_row + h * width;
          multiply({own_k, k_row, 1}, &q_t[0], &weights[0], n, count, width, n, 0);
          multiply({own_v, v_row, 1}, &g_t[0], &d_scores[0], n, count, width, n, 0);
          for (long j = 0; j < count; j++)
            for (long lane = 0; lane < n; lane += LANES) {
              Floats &weight = at(&weights[j * n + lane]), &d_score = at(&d_scores[j * n + lane]);
              weight = exponential(masked(weight, tile.seen[start + j], &bits[lane]) -
                                   at(&own_lse[lane]));
              d_score = weight * (d_score - at(&delta[lane]));
            }
          long place = ((stripe * key_heads + h) * keys + start) * width;
          multiply({&weights[0], n, 1}, &g_rows[0], grad_v + place, width, count, used, width, 1);
          multiply({&d_scores[0], n, 1}, &q_rows[0], grad_k + place, width, count, used, width, 1);
          multiply({own_k, 1, k_row}, &d_scores[0], &sums[0], n, width, count, n, 1);
        });
        for (long lane = 0; lane < used; lane++) tile.scatter(sums, grad_query, lane, scale);
      }
}

// Stores the new keys and values, in the prefix cache and in the blocks, and then attends.
extern "C" void decode(long threads, const Step *step, long heads, long key_heads, long width,
                       long window, double scale, float *q, long q_row, float *k, long k_row,
                       float *v, long v_row, float *cache, float *stored, float *output) {
  const Query *queries = step->queries;
  const long query_count = step->query_count, write_count = step->write_count;
  const long blocks = step->blocks, block_queries = step->block_queries;
  const long columns = step->columns, capacity = step->capacity;
  auto writes = (const Write *)(queries + query_count);
  auto cells = (const Cell *)(writes + write_count);
  long pair = 2 * width, group = heads / key_heads;
  Table lses(query_count * heads);
  Heads query{q, q_row, width}, out{output, heads * width, width}, lse{&lses[0], heads, 1};
  for (auto write = writes; write < writes + write_count; write++)
    for (long h = 0, i = write->query; h < key_heads; h++)
      for (float *place :
           {cache + (queries[i].slot * key_heads + h) * pair,
            stored + ((write->block * key_heads + h) * capacity + write->column) * pair}) {
        std::copy_n(k + i * k_row + h * width, width, place);
        std::copy_n(v + i * v_row + h * width, width, place + width);
      }
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic) if (columns > 64)
  for (long block = 0; block < blocks; block++)
    for (long h = 0; h < key_heads; h++) {
      Tile tile{{}, std::vector<uint32_t>(columns), h * group, group, width};
      for (long rank = 0; rank < block_queries; rank++) {
        Cell cell = cells[block * block_queries + rank];
        Query own = queries[cell.query];
        if (own.block != block || own.rank != rank) break;  // padding
        tile.tokens.push_back(cell.query);
        auto sees = (const uint8_t *)step->visible + cell.row * capacity;
        const long *position = step->positions + block * capacity;
        long oldest = window ? own.position - window : -1;
#pragma omp simd
        for (long j = 0; j < columns; j++)
          tile.seen[j] |= (sees[j] & (position[j] > oldest)) << rank;
      }
      if (tile.tokens.empty()) continue;
      std::vector<std::vector<long>> own_columns(tile.tokens.size());
      for (long j = 0; j < columns; j++)
        if (__builtin_popcount(tile.seen[j]) == 1)
          own_columns[__builtin_ctz(std::exchange(tile.seen[j], 0))].push_back(j);
      const float *pairs = stored + (block * key_heads + h) * capacity * pair;
      forward(tile, query, pairs, pair, pairs + width, pair, out, lse, scale);
      for (size_t rank = 0; rank < tile.tokens.size(); rank++)
        add_own_keys(own_columns[rank], pairs, tile.of(query, rank * group),
                     tile.of(out, rank * group), tile.of(lse, rank * group), group, width, scale);
    }
  for (long i = 0; i < query_count; i++) {  // a padding query repeats a real one, and its output
    long real = cells[queries[i].block * block_queries + queries[i].rank].query;
    if (real != i) std::copy_n(out.of(real, 0), heads * width, out.of(i, 0));
  }
}
