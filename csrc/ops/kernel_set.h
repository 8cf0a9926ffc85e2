// Builds a KernelSet from the primitives that a file under isa/ has defined:
//
//   kTilePanels   panels in a register tile
//   kByteOffset   added to activations: 128 where dot8 takes them unsigned, else 0
//   kNarrowRun    8-bit weights of one column that the multiplier takes together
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

// A set with instructions for whole matrices brings its own multiplier for 8-bit linear layers.
template <class NarrowMultiplier = TiledMultiplier<ByteSums>>
constexpr KernelSet kernel_set(const char* name) {
  return {.name = name,
          .narrow_bits = kShortSums ? 7 : 8,
          .packed_bytes = packed_bytes,
          .pack = pack_rows,
          .linear = linear<NarrowMultiplier>,
          .norm = norm_rows,
          .store = store_kv,
          .norm_heads = norm_heads,
          .attend = attend,
          .coarsen = kShortSums ? nullptr : coarsen,
          .attend_coarse = kShortSums ? nullptr : attend_coarse,
          .delta_rule = delta_rule,
          .elementwise = elementwise,
          .activate = activate_rows};
}

}  // namespace
}  // namespace glisk
