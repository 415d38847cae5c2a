#include "grid_attention.h"

#include <cmath>

namespace mtp::operations {
namespace {

// Both of attention's products are sums of weighted rows, which suits heads that are too short for dot products.
constexpr int kStep = 32;     // that a row given to `mix_values` is a multiple of, on every target
constexpr int kKeys = 64;     // in a tile, which stays in the L1 cache
constexpr int kQueries = 16;  // in a task

Matrix float_rows(const float* data, int columns) {
  Matrix m{};
  m.encoding = Encoding::F32;
  m.columns = columns;
  m.row_bytes = int64_t(columns) * sizeof(float);
  m.data = reinterpret_cast<const uint8_t*>(data);
  return m;
}

// RoPE for the cells of a grid.
class Turns {
 public:
  Turns(Engine& engine, const Attention& l, int64_t height, int64_t width, std::span<const int> axes)
      : engine_(engine), pairs_(l.size / 2), turns_(engine.arena.take<float>(height * width * l.size)) {
    float* by_place = engine.arena.take<float>(std::max(height, width) * l.size);
    for (int64_t place = 0; place < std::max(height, width); ++place) {
      for (int j = 0; j < pairs_; ++j) {
        const float angle = float(place) * l.frequencies[j];
        by_place[place * l.size + j] = std::cos(angle), by_place[place * l.size + pairs_ + j] = std::sin(angle);
      }
    }
    engine.for_rows(height * width, l.size, [&](int64_t cell) {
      const int64_t places[] = {0, cell / width, cell % width};
      for (int j = 0; j < pairs_; ++j) {
        const float* found = by_place + places[axes[j]] * l.size + j;
        turns_[cell * l.size + j] = found[0], turns_[cell * l.size + pairs_ + j] = found[pairs_];
      }
    });
  }

  void apply(int64_t cell, const float* x, float* out) const {
    const float *cosines = turns_ + 2 * cell * pairs_, *sines = cosines + pairs_;
    for (int j = 0; j < pairs_; ++j) {
      out[j] = x[j] * cosines[j] - x[pairs_ + j] * sines[j];
      out[pairs_ + j] = x[pairs_ + j] * cosines[j] + x[j] * sines[j];
    }
    engine_.round(out, 2 * pairs_);
  }

 private:
  const Engine& engine_;
  const int pairs_;
  float* const turns_;  // for each cell, its cosines and then its sines
};

}  // namespace

Activations grid_attention(Engine& engine, const Attention& l, size_t height, size_t width, std::span<const int> axes,
                           const Activations& q, const Activations& k, const Activations& v) {
  require(l.heads == l.kv_heads && !l.gated && !l.interleaved && l.query_norm.empty(), "the layer is not plain");
  require(2 * l.frequencies.size() == size_t(l.size) && axes.size() == l.frequencies.size(),
          "each dimension must be in a rotated pair that has an axis");
  for (const int axis : axes) require(axis >= 0 && axis < 3, "there are three axes");
  const int64_t cells = checked(size_t(checked(height)) * checked(width)), stride = l.heads * l.size;
  for (const Activations* x : {&q, &k, &v}) x->shaped(cells, stride);

  const Kernels& kernels = engine.kernels;
  const int size = l.size, padded = int(round_up(size, kStep)), threads = engine.pool.threads();
  // Rows of scores that are a power of two apart would share cache sets.
  const int64_t tiles = ceil_div(cells, kKeys), span = tiles * kKeys + 16, own = kQueries * (span + size + padded);
  const Turns turns(engine, l, height, width, axes);
  float* keys = engine.arena.take<float>(tiles * size * kKeys);  // of one head: [tiles, size, kKeys]
  float* values = engine.arena.take<float>(cells * padded);
  float* scratch = engine.arena.take<float>(threads * own);
  std::fill_n(keys, tiles * size * kKeys, 0.0f);
  std::fill_n(values, cells * padded, 0.0f);
  Activations out = Activations::make(cells, stride);

  for (int64_t head = 0; head < stride; head += size) {
    engine.pool.run(tiles, [&](int64_t tile, int thread) {
      float* turned = scratch + thread * own;
      for (int64_t cell = tile * kKeys; cell < std::min(cells, (tile + 1) * kKeys); ++cell) {
        turns.apply(cell, k.data + cell * stride + head, turned);
        for (int i = 0; i < size; ++i) keys[(tile * size + i) * kKeys + cell % kKeys] = turned[i];
        std::copy_n(v.data + cell * stride + head, size, values + cell * padded);
      }
    });
    engine.pool.run(ceil_div(cells, kQueries), [&](int64_t task, int thread) {
      const int64_t first = task * kQueries;
      const int count = int(std::min<int64_t>(kQueries, cells - first));
      float *scores = scratch + thread * own, *mixed = scores + kQueries * span, *queries = mixed + kQueries * padded;
      std::fill(scores, queries, 0.0f);
      for (int i = 0; i < count; ++i) turns.apply(first + i, q.data + (first + i) * stride + head, queries + i * size);
      kernels.blend(l.score_gain / std::sqrt(float(size)), queries, 0, queries, count * size);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        kernels.mix_values(float_rows(keys + tile * size * kKeys, kKeys), size, queries, size, scores + tile * kKeys,
                           int(span), count);
      }
      float top, totals[kQueries];
      for (int i = 0; i < count; ++i) totals[i] = kernels.exponentiate(scores + i * span, int(cells), &top);
      for (int64_t cell = 0; cell < cells; cell += kKeys) {
        kernels.mix_values(float_rows(values + cell * padded, padded), int(std::min<int64_t>(kKeys, cells - cell)),
                           scores + cell, int(span), mixed, padded, count);
      }
      for (int i = 0; i < count; ++i) {
        float* result = mixed + i * padded;
        kernels.blend(1 / totals[i], result, 0, result, padded);
        engine.round(result, padded);
        std::copy_n(result, size, out.data + (first + i) * stride + head);
      }
    });
  }
  return out;
}

}  // namespace mtp::operations
