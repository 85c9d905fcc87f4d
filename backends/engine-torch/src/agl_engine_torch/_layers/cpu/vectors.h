// The widest vector of this CPU, and a product of small matrices that stays in registers.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <new>
#include <vector>

#ifdef __AVX512F__
constexpr long LANES = 16, REGISTERS = 32;
#else
constexpr long LANES = 8, REGISTERS = 16;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define UNROLL _Pragma("GCC unroll 16")

// A vector that straddles two cache lines takes twice as long to load.
template <typename T>
struct Aligned {
  using value_type = T;
  T *allocate(size_t n) { return (T *)operator new(n * sizeof(T), std::align_val_t(64)); }
  void deallocate(T *p, size_t) { operator delete(p, std::align_val_t(64)); }
};
using Table = std::vector<float, Aligned<float>>;

inline Floats &at(float *p) { return *(Floats *)p; }
inline Floats at(const float *p) { return *(const Floats *)p; }
inline Floats all(float x) { return x - Floats{}; }
inline long round_up(long n, long step) { return (n + step - 1) / step * step; }

inline float total(Floats x) {
  typedef float Four __attribute__((vector_size(16)));
  Four sums = {x[0], x[1], x[2], x[3]};
  UNROLL for (int i = 4; i < LANES; i += 4) sums += Four{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// e^x = 2^n e^r, with Taylor's series for e^r. It is exactly 0 below -87.
inline Floats exponential(Floats x) {
  Floats bounded = x > 88.f ? all(88.f) : x;
  Floats shifted = bounded * 1.44269504f + 12582912.f;  // rounds n into the low bits
  Floats n = shifted - 12582912.f, r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = all(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    sum = sum * r + term;
  return x < -87.f ? Floats{} : sum * (Floats)(((Words)shifted + 127) << 23);
}

struct Strided {
  const float *data;
  long row, column;
};

template <int ROWS, int VECTORS>
inline void multiply_tile(Strided a, const float *b, float *c, long c_row, long depth, long n,
                          bool add) {
  Floats sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < VECTORS; j++)
      sums[i][j] = add ? at(c + i * c_row + j * LANES) : Floats{};
  for (long k = 0; k < depth; k++, a.data += a.column, b += n)
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] += a.data[i * a.row] * at(b + j * LANES);
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < VECTORS; j++) at(c + i * c_row + j * LANES) = sums[i][j];
}

template <int VECTORS, int ROWS = REGISTERS / 4>
void multiply_columns(Strided a, const float *b, float *c, long c_row, long m, long depth, long n,
                      bool add) {
  for (; m >= ROWS; m -= ROWS, a.data += ROWS * a.row, c += ROWS * c_row)
    multiply_tile<ROWS, VECTORS>(a, b, c, c_row, depth, n, add);
  if constexpr (ROWS > 1)
    if (m) multiply_columns<VECTORS, ROWS / 2>(a, b, c, c_row, m, depth, n, add);
}

// c[m, n] = a[m, depth] b[depth, n], or += with `add`. `n` is a multiple of LANES.
inline void multiply(Strided a, const float *b, float *c, long c_row, long m, long depth, long n,
                     bool add) {
  for (long j = 0, vectors; j < n; j += vectors * LANES) {
    long left = (n - j) / LANES;
    vectors = left == 4 ? 2 : std::min(left, 3L);
    auto run = vectors == 3   ? multiply_columns<3>
               : vectors == 2 ? multiply_columns<2>
                              : multiply_columns<1>;
    run(a, b + j, c + j, c_row, m, depth, n, add);
  }
}
