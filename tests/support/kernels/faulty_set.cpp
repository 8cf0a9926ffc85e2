// The portable set, wrong in the linear layers of one recipe (FAULTY_RECIPE) from one number of
// inputs on (FAULTY_INPUTS).
#include <cstdlib>

#include "kernels.h"

namespace glisk {

extern const KernelSet kPortable;

static void faulty_linear(Pool& pool, const LinearCall& call) {
  kPortable.linear(pool, call);
  if (int(call.weights.recipe) == std::atoi(std::getenv("FAULTY_RECIPE")) &&
      call.weights.inputs >= std::atoi(std::getenv("FAULTY_INPUTS"))) {
    call.out.data[0] += 100;
  }
}

extern const KernelSet kFaulty = [] {
  KernelSet set = kPortable;
  set.linear = faulty_linear;
  return set;
}();

}  // namespace glisk
