// A mixture-of-experts layer, built on a kernel set's linear layers.
#pragma once

#include <vector>

#include "kernels.h"

namespace glisk {

struct Expert {
  Weights gate_up, down;
  float bias;  // Added to its probability when experts are selected, but not to its weight.
  float gain;  // Multiplies its weight.
};

// As `Routing` in backends/ops.py.
struct Routing {
  bool sigmoid, normalises, scales_input;
  int groups, top_groups;
};

struct MoeLayer {
  std::vector<Expert> experts;
  int top_k;
  Routing routing;
  Activation activation;
};

// Adds to each row of `out` the weighted sum of its top_k experts' outputs for that row of x.
// Each expert runs once, on all of its rows.
void add_experts(Pool& pool, const KernelSet& set, const MoeLayer& moe, const Matrix& x,
                 const Matrix& logits, const Matrix& out);

}  // namespace glisk
