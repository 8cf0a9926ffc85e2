// Changes of integer width, for sets whose compilers find the right instructions themselves.
#pragma once

#include "vector.h"

namespace glisk {
namespace {

GLISK_INLINE Bytes low_bytes(vi x) { return __builtin_convertvector(x, Bytes); }
GLISK_INLINE Shorts low_shorts(vi x) { return __builtin_convertvector(x, Shorts); }

template <class Narrow>
GLISK_INLINE vi widen_bytes(Narrow x) {
  typedef int16_t Wide __attribute__((vector_size(4 * kLanes)));
  return vi(__builtin_convertvector(x, Wide));
}

}  // namespace
}  // namespace glisk
