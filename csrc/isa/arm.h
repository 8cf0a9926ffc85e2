// What the Arm sets share.
#pragma once

#include <arm_neon.h>

#define GLISK_LANES 4
#include "../ops/conversions.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 1;
constexpr int kZeroPoint = 0;
constexpr bool kShortSums = false;

GLISK_INLINE vf fmadd(vf a, vf b, vf c) {
  return vf(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
GLISK_INLINE vf vmin(vf a, vf b) { return vf(vminq_f32(float32x4_t(a), float32x4_t(b))); }
GLISK_INLINE vf vmax(vf a, vf b) { return vf(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }
GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  return vi(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

// The compiler splits each operand once per step, however many sums it meets.
GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  int32x4_t low = vmlal_s16(int32x4_t(sum), vmovn_s32(int32x4_t(a)), vmovn_s32(int32x4_t(b)));
  return vi(vmlal_s16(low, vshrn_n_s32(int32x4_t(a), 16), vshrn_n_s32(int32x4_t(b), 16)));
}

}  // namespace
}  // namespace glisk
