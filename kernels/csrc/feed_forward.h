#pragma once

#include <optional>
#include <span>

#include "routing.h"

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
  Choosing choosing;
  std::optional<SharedExpert> shared;
  bool gelu = false;              // the routed experts gate with that, in place of SiLU
  std::vector<float> gains = {};  // on each expert's result; empty for none
};

// Both write [x.rows, x.columns]. `chosen` and `shares` get [x.rows, top_k].
void mlp(Engine& engine, Input x, const Mlp& weights, float* out);
// The router reads `router_input`, or if that is null, x.
void moe(Engine& engine, Input x, const float* router_input, const Moe& weights, float* out, int* chosen,
         float* shares);

// The last step of `moe`, for a caller that runs the experts itself. `shares` is [rows, k], and `results` has a row
// for each. `out` holds the shared expert's result, and gets the sum.
// Without a shared expert, `shared_logits` is null and `out` is only written.
void add_experts(Engine& engine, int rows, int width, int k, const float* shared_logits, const float* shares,
                 const float* results, float* out);

}  // namespace mtp
