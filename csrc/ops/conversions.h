// Changes of integer width, for sets whose compilers find the right instructions themselves.
#pragma once

#include "vector.h"

namespace glisk {
namespace {

GLISK_INLINE Bytes low_bytes(vi x) { return __builtin_convertvector(x, Bytes); }
GLISK_INLINE Shorts low_shorts(vi x) { return __builtin_convertvector(x, Shorts); }

template <class Int8s>
GLISK_INLINE vi widen_bytes(Int8s x) {
  typedef int16_t Int16s __attribute__((vector_size(sizeof(vi))));
  return vi(__builtin_convertvector(x, Int16s));
}

}  // namespace
}  // namespace glisk
