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

struct Mixture {
  std::vector<Expert> experts;
  int top_k;
  Activation activation;
};

// Adds to each row of `out` its chosen experts' results for that row of x. The weights of the
// chosen are a softmax of their logits. Each expert runs once, on all of its rows.
void add_experts(Pool& pool, const KernelSet& set, const Mixture& mixture, const Matrix& x,
                 const Matrix& logits, const Matrix& out);

}  // namespace glisk
