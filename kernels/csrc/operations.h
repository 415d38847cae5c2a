// The operations that a layer is made of, on whole arrays. Each checks its sizes. The caller has the engine to itself.
#pragma once

#include <chrono>

#include "attention.h"
#include "feed_forward.h"
#include "gated_delta.h"

namespace mtp {

constexpr size_t kMaxSize = 1 << 24;  // of any one axis, which keeps index arithmetic in range

inline int checked(size_t size, size_t most = kMaxSize) {
  require(size >= 1 && size <= most, "a size is zero or too large");
  return int(size);
}

// [rows, columns] floats.
struct Activations {
  float* data = nullptr;
  size_t rows = 0, columns = 0;
  std::shared_ptr<float[]> owner = {};  // null for a view

  static Activations make(size_t rows, size_t columns) {
    std::shared_ptr<float[]> owner = allocate<float>(rows * columns);
    return {owner.get(), rows, columns, owner};
  }
  Input input() const { return {data, checked(rows), checked(columns)}; }
  Activations some(size_t first, size_t count) const { return {data + first * columns, count, columns}; }
  const float* shaped(size_t wanted_rows, size_t wanted_columns) const {
    require(rows == wanted_rows && columns == wanted_columns, "an input has the wrong shape");
    return data;
  }
};

// Surrounds one operation: it frees the working memory of the last, and charges its time to the engine's phase.
class Timed {
 public:
  explicit Timed(Engine& engine) : engine_(engine) { engine.arena.reset(); }
  ~Timed() { engine_.costs[engine_.phase].seconds += std::chrono::duration<double>(Clock::now() - began_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Engine& engine_;
  const Clock::time_point began_ = Clock::now();
};

namespace operations {

Activations add(Engine& engine, const Activations& x, const Activations& y);  // y may be a single row
Activations scale(Engine& engine, const Activations& x, float factor);
Activations rms_norm(Engine& engine, const Activations& x, std::span<const float> gamma, float eps);
// Norms each run of as many columns as `gamma` has.
Activations norm_runs(Engine& engine, const Activations& x, std::span<const float> gamma, float eps);
Activations columns(Engine& engine, const Activations& x, size_t first, size_t count);
Activations layer_norm(Engine& engine, const Activations& x, std::span<const float> gamma, std::span<const float> beta,
                       float eps);
Activations gelu(Engine& engine, const Activations& x, bool exact);
Activations gelu_gate(Engine& engine, const Activations& gate, const Activations& x);
std::vector<Activations> project(Engine& engine, const Activations& x, const std::vector<const Matrix*>& weights,
                                 bool round);
Activations biased_linear(Engine& engine, const Activations& x, const Matrix& weight, const Activations& bias);
Activations mlp(Engine& engine, const Activations& x, const Mlp& weights);
// The result, each row's experts (as floats) and their shares.
std::vector<Activations> moe(Engine& engine, const Activations& x, const Activations& router_input, const Moe& weights);
Activations gated_delta(Engine& engine, GatedDeltaState& state, const Activations& qkv, const Activations& z,
                        const Activations& a, const Activations& b, bool speculative, Parents parents);
// `q` may have no rows.
Activations attention(Engine& engine, KvCache& cache, const Activations& q, const Activations& k, const Activations& v,
                      Parents parents);
Activations recall(Engine& engine, const Attention& reader, const KvCache& cache, const Activations& q, Parents parents,
                   std::optional<Vantage> vantage);

}  // namespace operations
}  // namespace mtp
