#include "routing.h"

#include <cmath>
#include <span>

namespace mtp {
namespace {

constexpr float kSetBack = 1e4;  // more than any router's logits differ by

// The places of the k largest values, best first and lowest place on a tie.
void best_of(const float* values, int count, int k, int* best) {
  for (int place = 0, held = 0; place < count; ++place) {
    if (held == k && !(values[place] > values[best[k - 1]])) continue;
    int at = held < k ? held++ : k - 1;
    for (; at > 0 && values[place] > values[best[at - 1]]; --at) best[at] = best[at - 1];
    best[at] = place;
  }
}

struct Chooser {
  Engine& engine;
  const Input logits;
  const int k;
  const bool normalized;
  int* const chosen;
  float* const shares;

  // What is taken from each expert's logit to rank it.
  const float* setbacks(std::span<const int> preferred) const {
    float* found = engine.arena.take<float>(logits.columns);
    std::fill_n(found, logits.columns, preferred.empty() ? 0 : kSetBack);
    for (int expert : preferred) found[expert] = 0;
    return found;
  }

  // The shares are a softmax: over the chosen if `normalized`, else over all.
  void choose(int first, int end, std::span<const int> preferred) const {
    const int experts = logits.columns;
    const float* less = setbacks(preferred);
    float* scratch = engine.arena.take<float>(size_t(end - first) * experts);
    engine.for_rows(end - first, 4 * experts, [&](int64_t at) {
      const float* own = logits.data + (first + at) * experts;
      float *values = scratch + at * experts, *weights = shares + (first + at) * k, top, total = 0;
      int* best = chosen + (first + at) * k;
      for (int expert = 0; expert < experts; ++expert) values[expert] = own[expert] - less[expert];
      best_of(values, experts, k, best);
      if (!normalized) {
        std::copy_n(own, experts, values);
        total = engine.kernels.exponentiate(values, experts, &top);
      }
      for (int rank = 0; rank < k; ++rank) weights[rank] = (normalized ? own : values)[best[rank]];
      if (normalized) total = engine.kernels.exponentiate(weights, k, &top);
      for (int rank = 0; rank < k; ++rank) weights[rank] /= total;
    });
  }

  // The block keeps its first row's experts, and those to which its other rows gave the largest shares.
  void keep_within(int first, int end, int budget) const {
    float* wanted = engine.arena.take<float>(logits.columns);
    std::fill_n(wanted, logits.columns, 0.f);
    for (int64_t pair = int64_t(first) * k; pair < int64_t(end) * k; ++pair) {
      wanted[chosen[pair]] += pair / k == first ? INFINITY : shares[pair] + 1e-6f;
    }
    if (logits.columns - std::count(wanted, wanted + logits.columns, 0.f) <= budget) return;
    int* kept = engine.arena.take<int>(budget);
    best_of(wanted, logits.columns, budget, kept);
    choose(first + 1, end, {kept, size_t(budget)});
  }
};

}  // namespace

void choose_experts(Engine& engine, Input logits, const Choosing& choosing, int* chosen, float* shares) {
  const int rows = logits.rows, experts = logits.columns, k = choosing.top_k;
  require(k >= 1 && k <= experts, "top_k is out of range");
  for (int expert : choosing.preferred) require(expert >= 0 && expert < experts, "a preferred expert is out of range");
  const Chooser chooser{engine, logits, k, choosing.normalized, chosen, shares};
  chooser.choose(0, rows, choosing.preferred);
  int end = rows;
  for (auto block = choosing.budgets.rbegin(); block != choosing.budgets.rend(); ++block) {
    const auto [first, budget] = *block;
    require(first >= 0 && first < end && (!budget || budget >= k), "an expert budget does not fit its rows");
    if (budget) chooser.keep_within(first, end, budget);
    end = first;
  }
  std::vector<bool> seen(experts);
  for (int64_t pair = 0; pair < int64_t(rows) * k; ++pair) seen[chosen[pair]] = true;
  engine.experts_read += std::count(seen.begin(), seen.end(), true);
}

}  // namespace mtp
