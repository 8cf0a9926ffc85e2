// Builds a KernelSet from the primitives that a file under sets/ has defined:
//
//   kTilePanels   panels in a register tile
//   kByteOffset   added to activations: 128 where dot8 takes them unsigned, else 0
//   kShortSums    dot8 sums pairs into 16-bit lanes, rather than fours into 32-bit lanes
//   fmadd, vmax   a * b + c; the larger of two
//   dot8, dot16   sum + the dot product of the bytes, or of the int16, in each pair of words
//   low_bytes, low_shorts, widen_bytes   (generic ones are in conversions.h)
#pragma once

#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "linear.h"

namespace glisk {
namespace {

constexpr KernelSet kernel_set(const char* name) {
  return {name,   kShortSums ? 7 : 8, packed_bytes, pack_rows,    linear, norm_rows, store_kv,
          attend, delta_rule,         gate_rows,    activate_rows};
}

}  // namespace
}  // namespace glisk
