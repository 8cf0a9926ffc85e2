// Builds a KernelSet from the primitives that a file under isa/ has defined:
//
//   kTilePanels   panels in a register tile
//   kZeroPoint    added to activations: 128 where dot8 takes them unsigned, else 0
//   kInterleave   8-bit weights of one column that are adjacent in memory
//   kShortSums    dot8 sums pairs into 16-bit lanes, rather than fours into 32-bit lanes
//   fmadd, vmax   a * b + c; the larger of two
//   dot8, dot16   sum + the dot product of the bytes, or of the int16, in each pair of words
//   low_bytes, low_shorts, widen_bytes   (generic ones are in conversions.h)
#pragma once

#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "int8_attention.h"
#include "linear.h"

namespace glisk {
namespace {

// A set with instructions for whole matrices brings its own microkernel for W8A8.
template <class W8A8Microkernel = TiledMicrokernel<W8A8Sums>>
constexpr KernelSet kernel_set(const char* name) {
  return {.name = name,
          .w8a8_bits = kShortSums ? 7 : 8,
          .packed_bytes = packed_bytes,
          .pack = pack_rows,
          .linear = linear<W8A8Microkernel>,
          .norm = norm_rows,
          .store = store_kv,
          .norm_heads = norm_heads,
          .attend = attend,
          .quantise_kv = kShortSums ? nullptr : quantise_kv,
          .attend_int8 = kShortSums ? nullptr : attend_int8,
          .delta_rule = delta_rule,
          .elementwise = elementwise,
          .activate = activate_rows};
}

}  // namespace
}  // namespace glisk
