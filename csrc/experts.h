// A mixture of experts, from a set's linear layers.
#pragma once

#include <vector>

#include "kernels.h"

namespace glisk {

struct Expert {
  Weights gate_up, down;
  float bias;  // Added to its probability for choosing, but not for weighing.
  float gain;  // Multiplies its weight.
};

// As `Routing` in backends/ops.py.
struct Routing {
  bool sigmoid, normalises, scales_input;
  int groups, top_groups;
};

struct Mixture {
  std::vector<Expert> experts;
  int top_k;
  Routing routing;
  Activation activation;
};

// Adds to each row of `out` its chosen experts' results for that row of x, by their weights.
// Each expert runs once, on all of its rows.
void add_experts(Pool& pool, const KernelSet& set, const Mixture& mixture, const Matrix& x,
                 const Matrix& logits, const Matrix& out);

}  // namespace glisk
