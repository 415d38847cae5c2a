// Speculative rows that branch. A chain is the tree in which each row follows the one before.
#pragma once

#include <span>

#include "engine.h"

namespace mtp {

// For each row, the earlier one that it follows, or -1 if it follows what is committed. Empty for a chain.
using Parents = std::span<const int>;

// Some of those rows, each the child of the one before.
using Path = std::span<const int>;

inline void check_parents(Parents parents) {
  for (int row = 0; row < int(parents.size()); ++row)
    require(parents[row] >= -1 && parents[row] < row, "a row's parent must come before it");
}

inline void check_path(Path path, int64_t rows) {
  for (size_t i = 0; i < path.size(); ++i)
    require(path[i] >= 0 && path[i] < rows && (!i || path[i] > path[i - 1]), "a path's rows must exist, and ascend");
}

}  // namespace mtp
