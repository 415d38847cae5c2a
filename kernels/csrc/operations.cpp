#include "operations.h"

namespace mtp::operations {
namespace {

// A new array of x's shape, filled by body(offset of a row, that row of the result).
template <class Body>
Activations by_row(Engine& engine, const Activations& x, const Body& body) {
  const Input in = x.input();
  Activations out = Activations::make(x.rows, x.columns);
  engine.for_rows(in.rows, in.columns, [&](int64_t row) { body(row * in.columns, out.data + row * in.columns); });
  return out;
}

}  // namespace

Activations add(Engine& engine, const Activations& x, const Activations& y) {
  const bool broadcast = y.rows == 1;
  y.shaped(broadcast ? 1 : x.rows, x.columns);
  return by_row(engine, x, [&](int64_t at, float* total) {
    std::copy_n(x.data + at, x.columns, total);
    engine.kernels.blend(1, total, 1, broadcast ? y.data : y.data + at, int(x.columns));
    engine.round(total, x.columns);
  });
}

Activations scale(Engine& engine, const Activations& x, float factor) {
  return by_row(engine, x, [&](int64_t at, float* scaled) {
    for (size_t i = 0; i < x.columns; ++i) scaled[i] = factor * x.data[at + i];
    engine.round(scaled, x.columns);
  });
}

Activations rms_norm(Engine& engine, const Activations& x, std::span<const float> gamma, float eps) {
  require(gamma.size() == x.columns, "a norm has the wrong length");
  return by_row(engine, x,
                [&](int64_t at, float* out) { engine.rms_norm(x.data + at, gamma.data(), eps, out, int(x.columns)); });
}

Activations norm_runs(Engine& engine, const Activations& x, std::span<const float> gamma, float eps) {
  const size_t run = checked(gamma.size());
  require(x.columns % run == 0, "a norm's length does not divide the row's");
  return by_row(engine, x, [&](int64_t at, float* out) {
    for (size_t first = 0; first < x.columns; first += run)
      engine.rms_norm(x.data + at + first, gamma.data(), eps, out + first, int(run));
  });
}

Activations columns(Engine& engine, const Activations& x, size_t first, size_t count) {
  require(first <= x.columns && size_t(checked(count)) <= x.columns - first, "the columns are out of range");
  Activations out = Activations::make(checked(x.rows), count);
  engine.for_rows(x.rows, count,
                  [&](int64_t row) { std::copy_n(x.data + row * x.columns + first, count, out.data + row * count); });
  return out;
}

Activations layer_norm(Engine& engine, const Activations& x, std::span<const float> gamma, std::span<const float> beta,
                       float eps) {
  require(gamma.size() == x.columns && beta.size() == x.columns, "a norm has the wrong length");
  return by_row(engine, x, [&](int64_t at, float* out) {
    engine.kernels.layer_norm(x.data + at, gamma.data(), beta.data(), eps, out, int(x.columns));
    engine.round(out, x.columns);
  });
}

Activations gelu(Engine& engine, const Activations& x, bool exact) {
  return by_row(engine, x, [&](int64_t at, float* out) {
    engine.kernels.gelu(x.data + at, exact, out, int(x.columns));
    engine.round(out, x.columns);
  });
}

Activations gelu_gate(Engine& engine, const Activations& gate, const Activations& x) {
  gate.shaped(x.rows, x.columns);
  return by_row(engine, x, [&](int64_t at, float* out) {
    std::copy_n(x.data + at, x.columns, out);
    engine.kernels.gelu_gate(gate.data + at, out, int(x.columns));
    engine.round(out, x.columns);
  });
}

std::vector<Activations> project(Engine& engine, const Activations& x, const std::vector<const Matrix*>& weights,
                                 bool round) {
  Input in = x.input();
  std::vector<Activations> outs;
  std::vector<Product> products;
  for (const Matrix* weight : weights) {
    outs.push_back(Activations::make(x.rows, weight->rows));
    products.push_back(engine.product(*weight, in, outs.back().data, in.rows));
    products.back().round = round;
  }
  engine.run(products);
  return outs;
}

Activations biased_linear(Engine& engine, const Activations& x, const Matrix& weight, const Activations& bias) {
  Input in = x.input();
  Activations out = Activations::make(x.rows, weight.rows);
  Product product = engine.product(weight, in, out.data, in.rows);
  product.bias = bias.shaped(1, weight.rows);
  engine.run({product});
  return out;
}

Activations mlp(Engine& engine, const Activations& x, const Mlp& weights) {
  Activations out = Activations::make(x.rows, x.columns);
  mtp::mlp(engine, x.input(), weights, out.data);
  return out;
}

std::vector<Activations> moe(Engine& engine, const Activations& x, const Activations& router_input,
                             const Moe& weights) {
  const size_t k = checked(weights.choosing.top_k, weights.router.rows);
  Activations out = Activations::make(x.rows, x.columns);
  Activations experts = Activations::make(x.rows, k), shares = Activations::make(x.rows, k);
  int* chosen = engine.arena.take<int>(x.rows * k);
  const float* apart = router_input.shaped(x.rows, x.columns) == x.data ? nullptr : router_input.data;
  mtp::moe(engine, x.input(), apart, weights, out.data, chosen, shares.data);
  std::copy_n(chosen, x.rows * k, experts.data);
  return {out, experts, shares};
}

Activations gated_delta(Engine& engine, GatedDeltaState& state, const Activations& qkv, const Activations& z,
                        const Activations& a, const Activations& b, bool speculative, Parents parents) {
  const GatedDelta& l = state.layer();
  const size_t rows = checked(qkv.rows), width = size_t(l.value_heads) * l.value_size;
  Activations out = Activations::make(rows, width);
  state.forward(engine, int(rows), qkv.shaped(rows, l.channels()), z.shaped(rows, width), a.shaped(rows, l.value_heads),
                b.shaped(rows, l.value_heads), speculative, out.data, parents);
  return out;
}

Activations attention(Engine& engine, KvCache& cache, const Activations& q, const Activations& k, const Activations& v,
                      Parents parents) {
  const Attention& l = cache.layer();
  const size_t rows = checked(k.rows), width = size_t(l.kv_heads) * l.size;
  const float* queries = q.rows ? q.shaped(checked(q.rows), l.query_width()) : nullptr;
  Activations out = Activations::make(q.rows, size_t(l.heads) * l.size);
  cache.forward(engine, int(rows), k.shaped(rows, width), v.shaped(rows, width), int(q.rows), queries, out.data,
                parents);
  return out;
}

Activations recall(Engine& engine, const Attention& reader, const KvCache& cache, const Activations& q, Parents parents,
                   std::optional<Vantage> vantage) {
  const int rows = checked(q.rows);
  Activations out = Activations::make(rows, size_t(reader.heads) * reader.size);
  cache.recall(engine, reader, rows, q.shaped(rows, reader.query_width()), out.data, parents, vantage);
  return out;
}

}  // namespace mtp::operations
