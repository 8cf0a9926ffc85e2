// Which kernel sets this processor can run, and whether they compute the right thing on it.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace glisk {

// Returns the sets that this processor can run, fastest first. The last is always the portable set.
std::vector<const KernelSet*> runnable_sets();

// Runs every kernel of `set` and of the portable set on `rounds` ragged shapes. Returns a
// description of the first disagreement, or an empty string.
std::string check_against_portable(const KernelSet& set, int rounds);

}  // namespace glisk
