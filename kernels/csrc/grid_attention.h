// Attention among the patches of one image. Nothing is cached, so keys can be laid out for many queries at once.
#pragma once

#include "operations.h"

namespace mtp::operations {

// Every cell of a `height` by `width` grid attends to all. `axes` says whether each rotated pair follows its row (1)
// or its column (2). The layer must be plain: no norms, gate or shared keys, and all dimensions rotated.
Activations grid_attention(Engine& engine, const Attention& layer, size_t height, size_t width,
                           std::span<const int> axes, const Activations& q, const Activations& k, const Activations& v);

}  // namespace mtp::operations
