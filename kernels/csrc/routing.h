// Which experts each row gets.
#pragma once

#include "engine.h"

namespace mtp {

struct Choosing {
  int top_k;
  bool normalized;  // the chosen experts' shares are rescaled to add up to 1
  // For each block of rows, its first row and the most experts that it may have; 0 for no limit.
  std::vector<std::pair<int, int>> budgets = {};
  std::vector<int> preferred = {};  // these rank before all others
};

// From [rows, experts] logits. `chosen` and `shares` are [rows, top_k], best first and lowest index on a tie.
void choose_experts(Engine& engine, Input logits, const Choosing& choosing, int* chosen, float* shares);

}  // namespace mtp
