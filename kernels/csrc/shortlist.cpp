#include "shortlist.h"

#include <cmath>
#include <functional>

namespace mtp {
namespace {

constexpr int64_t kSampledRows = 1024;

// About the `count`th largest score, from an even sample.
float threshold(Arena& arena, const float* scores, int64_t size, int count) {
  const int64_t stride = std::max(1, count / 64) | 1, taken = ceil_div(size, stride);
  float* sample = arena.take<float>(taken);
  for (int64_t i = 0; i < taken; ++i) sample[i] = std::isnan(scores[i * stride]) ? INFINITY : scores[i * stride];
  float* rank = sample + std::min(taken - 1, count / stride);
  std::nth_element(sample, rank, sample + taken, std::greater());
  return *rank;
}

}  // namespace

Shortlist::Shortlist(Engine& engine, const Matrix& weight, int candidates)
    : kernels_(&engine.kernels),
      weight_(weight),
      candidates_(candidates),
      panels_(ceil_div(weight.rows, kernels_->sign_panel_rows)),
      panel_bytes_(kernels_->sign_panel_bytes(weight.columns)),
      signs_(allocate_zeros<uint8_t>(panels_ * panel_bytes_)),
      sizes_(panels_ * kernels_->sign_panel_rows) {
  const int columns = weight.columns, panel_rows = kernels_->sign_panel_rows;
  const size_t padded = round_up(columns, 16);
  float* rows = engine.arena.take<float>(padded * engine.pool.threads());

  // What all rows share shifts every score alike, so only each row's difference from it is kept.
  std::vector<float> centre(columns);
  const int64_t sampled = std::min(kSampledRows, weight.rows);
  for (int64_t i = 0; i < sampled; ++i) {
    kernels_->decode_row(weight, i * weight.rows / sampled, rows);
    kernels_->blend(1, centre.data(), 1.0f / sampled, rows, columns);
  }
  engine.pool.run(panels_, [&](int64_t panel, int thread) {
    float* decoded = rows + thread * padded;
    for (int64_t row = panel * panel_rows; row < std::min(weight.rows, (panel + 1) * panel_rows); ++row) {
      kernels_->decode_row(weight, row, decoded);
      sizes_[row] =
          kernels_->pack_signs(decoded, centre.data(), columns, row % panel_rows, &signs_[panel * panel_bytes_]);
    }
  });
}

int Shortlist::argmax(Engine& engine, Input x) const {
  require(x.rows == 1 && x.columns == weight_.columns, "a shortlist takes one row of the weight's width");
  const int panel_rows = kernels_->sign_panel_rows;
  uint8_t* tables = engine.arena.take<uint8_t>(kernels_->sign_tables_bytes(x.columns));
  float* scores = engine.arena.take<float>(sizes_.size());
  kernels_->make_sign_tables(x.data, x.columns, tables);
  engine.for_rows(panels_, panel_bytes_ / 8, [&](int64_t panel) {
    kernels_->multiply_signs(&signs_[panel * panel_bytes_], x.columns, tables, &sizes_[panel * panel_rows],
                             scores + panel * panel_rows);
  });

  const float least = threshold(engine.arena, scores, weight_.rows, candidates_);
  int* chosen = engine.arena.take<int>(weight_.rows);
  int count = 0;
  for (int row = 0; row < weight_.rows; ++row) {
    if (!(scores[row] < least)) chosen[count++] = row;
  }
  engine.run_rows(engine.product(weight_, x, scores, 1), chosen, count);
  engine.count_bytes(panels_ * panel_bytes_ + sizes_.size() * sizeof(float));

  float* exact = engine.arena.take<float>(count);
  for (int i = 0; i < count; ++i) exact[i] = scores[chosen[i]];
  const int best = kernels_->argmax(exact, count);
  return best < 0 ? -1 : chosen[best];
}

}  // namespace mtp
