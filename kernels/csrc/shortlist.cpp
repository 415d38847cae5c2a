#include "shortlist.h"

#include <cmath>
#include <functional>

namespace mtp {
namespace {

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

Shortlist::Shortlist(Engine& engine, const Matrix& weight, int candidates, const float* centre,
                     std::vector<float> directions)
    : kernels_(&engine.kernels),
      weight_(weight),
      candidates_(candidates),
      panels_(ceil_div(weight.rows, kernels_->sign_panel_rows)),
      panel_bytes_(kernels_->sign_panel_bytes(weight.columns)),
      signs_(allocate_zeros<uint8_t>(panels_ * panel_bytes_)),
      sizes_(panels_ * kernels_->sign_panel_rows),
      directions_(std::move(directions)),
      direction_count_(int(directions_.size() / weight.columns)),
      leanings_(sizes_.size() * direction_count_) {
  const int columns = weight.columns, panel_rows = kernels_->sign_panel_rows;
  const size_t padded = round_up(columns, 16);
  float* rows = engine.arena.take<float>(padded * engine.pool.threads());
  engine.pool.run(panels_, [&](int64_t panel, int thread) {
    float* rest = rows + thread * padded;
    for (int row = 0; row < panel_rows && panel * panel_rows + row < weight.rows; ++row) {
      kernels_->decode_row(weight, panel * panel_rows + row, rest);
      kernels_->blend(1, rest, -1, centre, columns);
      for (int i = 0; i < direction_count_; ++i) {
        const float* direction = &directions_[size_t(i) * columns];
        const float leaning = kernels_->dot(rest, direction, columns);
        kernels_->blend(1, rest, -leaning, direction, columns);
        leanings_[(panel * direction_count_ + i) * panel_rows + row] = leaning;
      }
      sizes_[panel * panel_rows + row] = kernels_->pack_signs(rest, columns, row, &signs_[panel * panel_bytes_]);
    }
  });
}

std::pair<std::vector<int32_t>, std::vector<float>> Shortlist::scores(Engine& engine, Input x) const {
  require(x.rows == 1 && x.columns == weight_.columns, "a shortlist takes one row of the weight's width");
  const int panel_rows = kernels_->sign_panel_rows;
  uint8_t* tables = engine.arena.take<uint8_t>(kernels_->sign_tables_bytes(x.columns));
  float* scores = engine.arena.take<float>(sizes_.size());
  float *rest = engine.arena.take<float>(x.columns), *leanings = engine.arena.take<float>(direction_count_);
  std::copy_n(x.data, x.columns, rest);
  for (int i = 0; i < direction_count_; ++i) {
    leanings[i] = kernels_->dot(rest, &directions_[size_t(i) * x.columns], x.columns);
    kernels_->blend(1, rest, -leanings[i], &directions_[size_t(i) * x.columns], x.columns);
  }
  kernels_->make_sign_tables(rest, x.columns, tables);
  engine.for_rows(panels_, panel_bytes_ / 8, [&](int64_t panel) {
    ask_for(&leanings_[panel * direction_count_ * panel_rows], direction_count_ * panel_rows);
    ask_for(&sizes_[panel * panel_rows], panel_rows), ask_for(scores + panel * panel_rows, panel_rows);
    kernels_->multiply_signs(&signs_[panel * panel_bytes_], x.columns, tables, &sizes_[panel * panel_rows],
                             scores + panel * panel_rows);
    for (int i = 0; i < direction_count_; ++i) {
      kernels_->blend(1, scores + panel * panel_rows, leanings[i],
                      &leanings_[(panel * direction_count_ + i) * panel_rows], panel_rows);
    }
  });

  const float least = threshold(engine.arena, scores, weight_.rows, candidates_);
  int* chosen = engine.arena.take<int>(weight_.rows);
  int count = 0;
  for (int row = 0; row < weight_.rows; ++row) {
    if (!(scores[row] < least)) chosen[count++] = row;
  }
  engine.run_rows(engine.product(weight_, x, scores, 1), chosen, count);
  engine.count_bytes(panels_ * panel_bytes_ + (sizes_.size() + leanings_.size()) * sizeof(float));

  std::vector<float> exact(count);
  for (int i = 0; i < count; ++i) exact[i] = scores[chosen[i]];
  return {{chosen, chosen + count}, std::move(exact)};
}

}  // namespace mtp
