#pragma once

#include <span>

#include "engine.h"

namespace mtp {

// down(silu(gate(x)) * up(x)): one matrix each, or one per expert.
struct Mlp {
  std::span<const Matrix> gate, up, down;
};

struct Moe {
  const Matrix& router;
  Mlp experts;
  int top_k;
  const Matrix& shared_gate;
  Mlp shared;
};

// Both write [x.rows, x.columns].
void mlp(Engine& engine, Input x, const Mlp& weights, float* out);
void moe(Engine& engine, Input x, const Moe& weights, float* out);

}  // namespace mtp
