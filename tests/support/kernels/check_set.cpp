// Lists the runnable sets, then checks the set named by -DSET for argv[1] rounds.
#include <iostream>

#include "dispatch.h"

namespace glisk {
extern const KernelSet SET;
}

int main(int, char** argv) {
  std::cout << "runnable:";
  for (auto* set : glisk::runnable_sets()) {
    std::cout << " " << set->name;
  }
  std::string fault = glisk::check_against_portable(glisk::SET, std::stoi(argv[1]));
  std::cout << "\n" << (fault.empty() ? "agrees" : fault) << "\n";
}
