// Builds a KernelSet from the primitives that a file under isa/ has defined:
//
//   kTilePanels   panels in a register tile
//   kZeroPoint    added to activations: 128 where dot8 takes them unsigned, else 0
//   kInterleave   8-bit weights of one column that are adjacent in memory
//   kShortSums    dot8 sums pairs into 16-bit lanes, rather than fours into 32-bit lanes
//   fmadd         a * b + c
//   vmin, vmax    the smaller and the larger of two
//   dot8, dot16   sum + the dot product of the bytes, or of the int16, in each pair of words
//   add_halves, add_widened   only with kShortSums: widen such sums
//   low_bytes, low_shorts, widen_bytes   (generic ones are in conversions.h)
#pragma once

#include "attention.h"
#include "delta.h"
#include "depthwise.h"
#include "elementwise.h"
#include "int8_attention.h"
#include "linear.h"
#include "pack.h"
#include "relative_attention.h"

namespace glisk {
namespace {

// A set with instructions for whole matrices brings its own microkernel for W8A8, and its own
// products for int8 attention.
template <template <int Bits> class Sums = ByteSums,
          class W8A8Microkernel = TiledMicrokernel<Sums<8>>, class Products = TiledProducts>
constexpr KernelSet kernel_set(const char* name) {
  return {.name = name,
          .has_short_sums = kShortSums,
          .packed_bytes = packed_bytes,
          .pack = pack_rows<typename W8A8Microkernel::Operands>,
          .linear = linear<Sums, W8A8Microkernel>,
          .norm = norm_rows,
          .store = store_kv,
          .norm_heads = norm_heads,
          .attend = attend,
          .quantise_kv = quantise_kv,
          .attend_int8 = attend_int8<Products>,
          .attend_relative = attend_relative,
          .depthwise = depthwise,
          .delta_rule = delta_rule,
          .elementwise = elementwise,
          .activate = activate_rows};
}

}  // namespace
}  // namespace glisk
