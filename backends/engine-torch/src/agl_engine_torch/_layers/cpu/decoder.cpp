// One decoding step through all of llama.py's layers, without returning to Python between them.
#include "kernels.h"

struct Norm {
  const float *weight;  // null where the layer has no such norm
  double epsilon;
};

struct DecoderLayer {
  Linear qkv, out, up, down;
  Norm input_norm, mlp_norm, query_norm, key_norm;
  long heads, key_heads, width, window;
  double scale, residual_scale;
};

// Updates `x` in place. `caches` has, for each layer, the prefix cache's address and the blocks'.
extern "C" void decode_layers(long threads, const Step *step, const DecoderLayer *layers,
                              long count, float *x, const float *cos, const float *signed_sin,
                              float *const *caches) {
  static thread_local Table memory;
  for (auto layer = layers; layer < layers + count; layer++, caches += 2) {
    long rows = step->query_count, hidden = layer->qkv.depth, width = layer->width;
    long heads = layer->heads, key_heads = layer->key_heads, qk_row = (heads + key_heads) * width;
    long size = rows * std::max({hidden, layer->qkv.columns, layer->up.columns});
    memory.resize(std::max<size_t>(memory.size(), 3 * size));
    float *a = &memory[0], *b = a + size, *c = b + size;
    auto norm = [&](Norm by, const float *from, float *to, long rows, long width) {
      rms_norm(threads, from, nullptr, to, rows, width, by.weight, by.epsilon);
    };
    auto add_to_x = [&](const float *branch) {
      for (long i = 0; i < rows * hidden; i += LANES)
        at(x + i) += at(branch + i) * (float)layer->residual_scale;
    };

    norm(layer->input_norm, x, a, rows, hidden);
    linear(threads, a, b, rows, &layer->qkv);
    for (long row = 0; layer->query_norm.weight && row < rows; row++) {
      float *q = b + row * layer->qkv.columns, *k = q + heads * width;
      norm(layer->query_norm, q, q, heads, width);
      norm(layer->key_norm, k, k, key_heads, width);
    }
    apply_rope(threads, b, layer->qkv.columns, c, rows, heads + key_heads, width, cos, signed_sin,
               1);
    decode(threads, step, heads, key_heads, width, layer->window, layer->scale, c, qk_row,
           c + heads * width, qk_row, b + qk_row, layer->qkv.columns, caches[0], caches[1], a);
    linear(threads, a, b, rows, &layer->out);
    add_to_x(b);

    norm(layer->mlp_norm, x, a, rows, hidden);
    linear(threads, a, b, rows, &layer->up);
    silu_and_mul(threads, b, nullptr, a, rows, layer->down.depth);
    linear(threads, a, b, rows, &layer->down);
    add_to_x(b);
  }
}
