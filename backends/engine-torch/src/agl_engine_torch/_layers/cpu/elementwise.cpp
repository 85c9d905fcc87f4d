// Norms, rotary positions and the gate, each in one pass. Widths are multiples of LANES.
#include "vectors.h"

#define EACH_ROW                                                                                 \
  _Pragma("omp parallel for num_threads(threads) if (rows > 32)") for (long row = 0; row < rows; \
                                                                       row++)

// With a `gradient`, `out` is that of x.
extern "C" void rms_norm(long threads, const float *x, const float *gradient, float *out, long rows,
                     long width, const float *weight, double epsilon) {
  EACH_ROW {
    long start = row * width;
    Floats squares = {}, pulls = {};
    for (long i = 0; i < width; i += LANES) {
      Floats own = at(x + start + i);
      squares += own * own;
      if (gradient) pulls += own * at(gradient + start + i) * at(weight + i);
    }
    float scale = 1 / std::sqrt(total(squares) / width + (float)epsilon);
    float pull = total(pulls) * scale * scale / width;
    for (long i = 0; i < width; i += LANES) {
      Floats own = at(x + start + i);
      at(out + start + i) = gradient
                                ? (at(gradient + start + i) * at(weight + i) - own * pull) * scale
                                : own * scale * at(weight + i);
    }
  }
}

// Turning the other way, with a `direction` of -1, is its own gradient.
extern "C" void apply_rope(long threads, const float *x, long x_row, float *out, long rows, long heads,
                       long width, const float *cos, const float *signed_sin, double direction) {
  EACH_ROW for (long head = 0; head < heads; head++) {
    const float *own = x + row * x_row + head * width;
    for (long i = 0; i < width; i += LANES) {
      Floats other = at(own + (i < width / 2 ? i + width / 2 : i - width / 2)) * (float)direction;
      at(out + (row * heads + head) * width + i) =
          at(own + i) * at(cos + row * width + i) + other * at(signed_sin + row * width + i);
    }
  }
}

// A row of x is `width` gates and then as many values. With a `gradient`, `out` is that of x.
extern "C" void silu_and_mul(long threads, const float *x, const float *gradient, float *out, long rows,
                     long width) {
  EACH_ROW for (long i = 0; i < width; i += LANES) {
    long place = 2 * row * width + i;
    Floats gates = at(x + place), values = at(x + place + width);
    Floats sigmoid = 1.f / (1.f + exponential(-gates)), silu = gates * sigmoid;
    if (gradient) {
      Floats pull = at(gradient + row * width + i);
      at(out + place) = pull * values * (sigmoid + silu * (1.f - sigmoid));
      at(out + place + width) = pull * silu;
    } else {
      at(out + row * width + i) = silu * values;
    }
  }
}
