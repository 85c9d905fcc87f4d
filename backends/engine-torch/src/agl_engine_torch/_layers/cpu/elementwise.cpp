// RMSNorm, rotary positions and SwiGLU, each in one pass. Widths are multiples of LANES.
#include "kernels.h"

#define EACH_ROW                                                                                 \
  _Pragma("omp parallel for num_threads(threads) if (rows > 32)") for (long row = 0; row < rows; \
                                                                       row++)

// Given the output's `gradient`, it writes x's.
extern "C" void rms_norm(long threads, const float *x, const float *gradient, float *out,
                         long rows, long width, const float *weight, double epsilon) {
  EACH_ROW {
    long start = row * width;
    Floats squares = {}, dots = {};
    for (long i = 0; i < width; i += LANES) {
      Floats own = at(x + start + i);
      squares += own * own;
      if (gradient) dots += own * at(gradient + start + i) * at(weight + i);
    }
    float scale = 1 / std::sqrt(total(squares) / width + (float)epsilon);
    float shift = total(dots) * scale * scale / width;
    for (long i = 0; i < width; i += LANES) {
      Floats own = at(x + start + i);
      at(out + start + i) = gradient
                                ? (at(gradient + start + i) * at(weight + i) - own * shift) * scale
                                : own * scale * at(weight + i);
    }
  }
}

// The backward pass is the inverse rotation: a `direction` of -1.
extern "C" void apply_rope(long threads, const float *x, long x_row, float *out, long rows,
                           long heads, long width, const float *cos, const float *signed_sin,
                           double direction) {
  EACH_ROW for (long head = 0; head < heads; head++) {
    const float *own = x + row * x_row + head * width;
    for (long i = 0; i < width; i += LANES) {
      Floats other = at(own + (i < width / 2 ? i + width / 2 : i - width / 2)) * (float)direction;
      at(out + (row * heads + head) * width + i) =
          at(own + i) * at(cos + row * width + i) + other * at(signed_sin + row * width + i);
    }
  }
}

// A row of x is `width` gates, then `width` values. Given the output's `gradient`, it writes x's.
extern "C" void silu_and_mul(long threads, const float *x, const float *gradient, float *out,
                             long rows, long width) {
  EACH_ROW for (long i = 0; i < width; i += LANES) {
    long place = 2 * row * width + i;
    Floats gates = at(x + place), values = at(x + place + width);
    Floats sigmoid = 1.f / (1.f + exponential(-gates)), silu = gates * sigmoid;
    if (gradient) {
      Floats grad = at(gradient + row * width + i);
      at(out + place) = grad * values * (sigmoid + silu * (1.f - sigmoid));
      at(out + place + width) = grad * silu;
    } else {
      at(out + row * width + i) = silu * values;
    }
  }
}
