#include "grid_attention.h"

#include <cmath>

namespace mtp::operations {
namespace {

constexpr int kKeys = 64;     // in a tile, which stays in the L1 cache
constexpr int kQueries = 24;  // in a task

Matrix rows_of(Encoding type, const void* data, int64_t rows, int64_t columns, int64_t stride) {
  Matrix m{};
  m.encoding = type;
  m.rows = rows;
  m.columns = int(columns);
  m.row_bytes = stride * float_bytes(type);
  m.data = static_cast<const uint8_t*>(data);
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

  // A head is too short for dot products along it. So keys and values are both transposed: scores are weighted sums
  // of the keys' rows, and results are dot products with the values' rows, in BF16 where the target has that.
  const Kernels& kernels = engine.kernels;
  const bool narrows = kernels.multiply_bf16 && engine.activations == Encoding::BF16;
  const Encoding type = narrows ? Encoding::BF16 : Encoding::F32;
  const int size = l.size, threads = engine.pool.threads(), bytes = float_bytes(type);
  // Rows that are a power of two apart would share cache sets.
  const int64_t tiles = ceil_div(cells, kKeys), span = tiles * kKeys + 32;
  const int64_t own = round_up(kQueries * (2 * span + size) + size * (kKeys + 1), 16);
  const Turns turns(engine, l, height, width, axes);
  float* keys = engine.arena.take<float>(tiles * size * kKeys);       // of one head: [tiles, size, kKeys]
  uint8_t* values = engine.arena.take<uint8_t>(size * span * bytes);  // [size, span]
  float* scratch = engine.arena.take<float>(threads * own);
  std::fill_n(keys, tiles * size * kKeys, 0.0f);
  Activations out = Activations::make(cells, stride);

  for (int64_t head = 0; head < stride; head += size) {
    engine.pool.run(tiles, [&](int64_t tile, int thread) {
      float *transposed = scratch + thread * own, *turned = transposed + size * kKeys;
      const int64_t first = tile * kKeys, count = std::min<int64_t>(kKeys, cells - first);
      for (int64_t at = 0; at < count; ++at) {
        const int64_t from = (first + at) * stride + head;
        turns.apply(first + at, k.data + from, turned);
        for (int i = 0; i < size; ++i)
          keys[(tile * size + i) * kKeys + at] = turned[i], transposed[i * kKeys + at] = v.data[from + i];
      }
      for (int i = 0; i < size; ++i)
        kernels.narrow(type, transposed + i * kKeys, values + (i * span + first) * bytes, int(count));
    });
    engine.pool.run(ceil_div(cells, kQueries), [&](int64_t task, int thread) {
      const int64_t first = task * kQueries;
      const int count = int(std::min<int64_t>(kQueries, cells - first));
      float *scores = scratch + thread * own, *narrowed = scores + kQueries * span,
            *queries = narrowed + kQueries * span;
      std::fill_n(scores, count * span, 0.0f);
      for (int i = 0; i < count; ++i) turns.apply(first + i, q.data + (first + i) * stride + head, queries + i * size);
      kernels.blend(l.score_gain / std::sqrt(float(size)), queries, 0, queries, count * size);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        kernels.mix_values(rows_of(Encoding::F32, keys + tile * size * kKeys, size, kKeys, kKeys), size, queries, size,
                           scores + tile * kKeys, int(span), count);
      }
      float top, totals[kQueries], *results[kQueries];
      const void* weights[kQueries];
      for (int i = 0; i < count; ++i) {
        totals[i] = kernels.exponentiate(scores + i * span, int(cells), &top);
        if (narrows) kernels.narrow(type, scores + i * span, narrowed + i * span / 2, int(cells));
        weights[i] = narrows ? narrowed + i * span / 2 : scores + i * span;
        results[i] = out.data + (first + i) * stride + head;
      }
      const auto multiply = narrows ? kernels.multiply_bf16 : kernels.multiply_floats;
      multiply(rows_of(type, values, size, cells, span), 0, size, weights, results, count);
      for (int i = 0; i < count; ++i) {
        kernels.blend(1 / totals[i], results[i], 0, results[i], size);
        engine.round(results[i], size);
      }
    });
  }
  return out;
}

}  // namespace mtp::operations
