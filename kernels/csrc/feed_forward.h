#pragma once

#include <optional>
#include <span>

#include "engine.h"

namespace mtp {

// down(silu(gate(x)) * up(x)): one matrix each, or one per expert.
struct Mlp {
  std::span<const Matrix> gate, up, down;
};

// The expert that every row passes through, and the one row of weights that sets its share.
struct SharedExpert {
  const Matrix& gate;
  Mlp mlp;
};

struct Moe {
  const Matrix& router;
  Mlp experts;
  int top_k;
  bool normalized;  // the chosen experts' shares are rescaled to add up to 1
  std::optional<SharedExpert> shared;
};

// Both write [x.rows, x.columns].
void mlp(Engine& engine, Input x, const Mlp& weights, float* out);
void moe(Engine& engine, Input x, const Moe& weights, float* out);

// The first and last steps of `moe`, for a caller that runs the experts itself. `chosen` and `shares`
// are [rows, k], and `results` has a row for each. `out` holds the shared expert's result, and gets the sum.
// Without a shared expert, `shared_logits` is null and `out` is only written.
void choose_experts(Engine& engine, const float* logits, int rows, int experts, int k, bool normalized, int* chosen,
                    float* shares);
void add_experts(Engine& engine, int rows, int width, int k, const float* shared_logits, const float* shares,
                 const float* results, float* out);

}  // namespace mtp
