#pragma once

#include "engine.h"

namespace mtp {

// Finds a large matrix's best rows for an input cheaply: a one-bit copy scores every row, and the
// matrix itself rescores the best of them. Now and then it misses, so it is for drafts alone.
class Shortlist {
 public:
  // Real rows share a `centre`, which shifts every score alike, and lean along a few orthonormal
  // `directions` [count, columns], which would use up the one bit. Only what is left becomes signs.
  Shortlist(Engine& engine, const Matrix& weight, int candidates, const float* centre, std::vector<float> directions);
  bool made_by(const Engine& engine) const { return &engine.kernels == kernels_; }
  // The likely rows in ascending order, with their exact scores. Any whose score is not a number is among them.
  std::pair<std::vector<int32_t>, std::vector<float>> scores(Engine& engine, Input x) const;

 private:
  const Kernels* kernels_;  // the copy's layout is theirs
  const Matrix weight_;
  const int candidates_;
  const int64_t panels_;
  const size_t panel_bytes_;
  Buffer<uint8_t> signs_;
  std::vector<float> sizes_;  // per row
  const std::vector<float> directions_;
  const int direction_count_;
  std::vector<float> leanings_;  // [panels, directions, rows of a panel]
};

}  // namespace mtp
