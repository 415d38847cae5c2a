#include "feed_forward.h"

#include <cmath>
#include <numeric>

namespace mtp {
namespace {

// The hidden activations of `rows` passes through an MLP.
struct Hidden {
  float *gate, *up;
  Input input;

  Hidden(Engine& engine, const Mlp& weights, size_t count, int rows, int columns) {
    require(weights.gate.size() == count && weights.up.size() == count && weights.down.size() == count,
            "an MLP has the wrong number of matrices");
    const int width = weights.down[0].columns;  // a stack's matrices all have one shape
    require(weights.gate[0].rows == width && weights.up[0].rows == width && weights.down[0].rows == columns,
            "an MLP's matrices do not fit each other");
    gate = engine.arena.take<float>(size_t(rows) * width);
    up = engine.arena.take<float>(size_t(rows) * width);
    input = {up, rows, width};
  }

  void activate(Engine& engine, bool gelu = false) {
    const int width = input.columns;
    engine.for_rows(input.rows, 2 * width, [&](int64_t row) {
      (gelu ? engine.kernels.gelu_gate : engine.kernels.silu_gate)(gate + row * width, up + row * width, width);
      engine.round(up + row * width, width);
    });
  }
};

}  // namespace

void mlp(Engine& engine, Input x, const Mlp& w, float* out) {
  Hidden hidden(engine, w, 1, x.rows, x.columns);
  engine.run({engine.product(w.gate[0], x, hidden.gate, x.rows), engine.product(w.up[0], x, hidden.up, x.rows)});
  hidden.activate(engine);
  engine.run({engine.product(w.down[0], hidden.input, out, x.rows)});
}

void moe(Engine& engine, Input x, const float* router_input, const Moe& w, float* out, int* chosen, float* shares) {
  const int experts = int(w.experts.gate.size()), k = w.choosing.top_k, rows = x.rows, width = x.columns;
  require(w.router.rows == experts && (!w.shared || w.shared->gate.rows == 1), "the router does not fit the experts");
  require(k >= 1 && k <= experts && int64_t(rows) * k < INT32_MAX, "top_k is out of range");
  require(w.gains.empty() || int(w.gains.size()) == experts, "each expert needs one gain");
  const int pairs = rows * k;  // pair p is rank p % k of row p / k
  Arena& arena = engine.arena;
  Hidden routed(engine, w.experts, experts, pairs, width);
  std::optional<Hidden> shared;

  float *logits = arena.take<float>(size_t(rows) * experts), *shared_logits = nullptr;
  Input apart{router_input, rows, width};
  std::vector<Product> products = {engine.product(w.router, router_input ? apart : x, logits, rows)};
  if (w.shared) {
    shared.emplace(engine, w.shared->mlp, 1, rows, width);
    shared_logits = arena.take<float>(rows);
    products.push_back(engine.product(w.shared->gate, x, shared_logits, rows));
    products.push_back(engine.product(w.shared->mlp.gate[0], x, shared->gate, rows));
    products.push_back(engine.product(w.shared->mlp.up[0], x, shared->up, rows));
  }
  products[0].round = false;
  engine.run(products);

  int *by_expert = arena.take<int>(pairs), *sources = arena.take<int>(pairs);
  choose_experts(engine, {logits, rows, experts}, w.choosing, chosen, shares);
  std::iota(by_expert, by_expert + pairs, 0);
  std::sort(by_expert, by_expert + pairs,
            [&](int a, int b) { return std::pair(chosen[a], a) < std::pair(chosen[b], b); });
  for (int i = 0; i < pairs; ++i) sources[i] = by_expert[i] / k;

  // Each distinct expert is read once, for all the rows that chose it.
  auto for_each_expert = [&](auto body) {
    for (int first = 0, end = 0; first < pairs; first = end) {
      const int expert = chosen[by_expert[first]];
      while (end < pairs && chosen[by_expert[end]] == expert) ++end;
      body(expert, first, end - first);
    }
  };
  products.clear();
  for_each_expert([&](int expert, int first, int count) {
    products.push_back(
        engine.product(w.experts.gate[expert], x, routed.gate, count, sources + first, by_expert + first));
    products.push_back(engine.product(w.experts.up[expert], x, routed.up, count, sources + first, by_expert + first));
  });
  engine.run(products);
  if (shared) shared->activate(engine);
  routed.activate(engine, w.gelu);

  float* results = arena.take<float>(size_t(pairs) * width);
  products.clear();
  if (shared) products.push_back(engine.product(w.shared->mlp.down[0], shared->input, out, rows));
  for_each_expert([&](int expert, int first, int count) {
    products.push_back(
        engine.product(w.experts.down[expert], routed.input, results, count, by_expert + first, by_expert + first));
  });
  engine.run(products);
  float* weighted = w.gains.empty() ? shares : arena.take<float>(pairs);
  for (int pair = 0; weighted != shares && pair < pairs; ++pair) weighted[pair] = shares[pair] * w.gains[chosen[pair]];
  add_experts(engine, rows, width, k, shared_logits, weighted, results, out);
}

void add_experts(Engine& engine, int rows, int width, int k, const float* shared_logits, const float* shares,
                 const float* results, float* out) {
  engine.for_rows(rows, int64_t(k) * width, [&](int64_t row) {
    if (!shared_logits) std::fill_n(out + row * width, width, 0.f);
    float keep = shared_logits ? 1 / (1 + std::exp(-shared_logits[row])) : 1;
    for (int64_t pair = row * k; pair < (row + 1) * k; ++pair, keep = 1) {
      engine.kernels.blend(keep, out + row * width, shares[pair], results + pair * width, width);
    }
    engine.round(out + row * width, width);
  });
}

}  // namespace mtp
