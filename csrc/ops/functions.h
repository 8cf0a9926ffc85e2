// Vectorised rounding, exponentials and activations.
#pragma once

#include "vector.h"

namespace glisk {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();
constexpr float kTiny = 1e-30f;  // Keeps the scale of an all-zero row finite.

// Adding this rounds a float below 2^22 to an integer, which the low bits then hold.
constexpr float kRounder = 12582912.f;

GLISK_INLINE void store_bytes(void* to, vf rounded) { store(to, low_bytes(vi(rounded))); }
GLISK_INLINE void store_shorts(void* to, vf rounded) { store(to, low_shorts(vi(rounded))); }

// Returns words whose byte i is the low byte of rounded[i], which takes no shuffle.
GLISK_INLINE vi interleave_bytes(const vf (&rounded)[kWordBytes]) {
  const vu low = (vu(rounded[0]) & 255) | vu(rounded[1]) << 8;
  const vu high = (vu(rounded[2]) & 255) | vu(rounded[3]) << 8;
  return vi((low & 0xffff) | high << 16);
}

GLISK_INLINE vf vsqrt(vf x) {
  vf roots;
  for (int lane = 0; lane < kLanes; lane++) {
    roots[lane] = __builtin_sqrtf(x[lane]);
  }
  return roots;
}

template <int Bit = kLanes / 2>
GLISK_INLINE float max_lanes(vf x) {
  if constexpr (Bit == 0) {
    return x[0];
  } else {
    return max_lanes<Bit / 2>(vmax(x, swap_lanes<Bit>(x)));
  }
}

// Returns 2^x for x below 127, and exactly 0 from -100 down, so that nothing after it is subnormal.
// Least-squares polynomials on [-0.5, 0.5]: relative error 1e-7 if Exact, and 3e-6 otherwise.
template <bool Exact = true>
GLISK_INLINE vf vexp2(vf x) {
  const vf rounded = x + kRounder;
  const vf f = x - (rounded - kRounder);
  vf p;
  if constexpr (Exact) {
    p = fmadd(f, splat(0.00132186722f), splat(0.00967169832f));
    p = fmadd(p, f, splat(0.0555089302f));
    p = fmadd(p, f, splat(0.240222380f));
    p = fmadd(p, f, splat(0.693146884f));
  } else {
    p = fmadd(f, splat(0.00960039534f), splat(0.0559168942f));
    p = fmadd(p, f, splat(0.240237191f));
    p = fmadd(p, f, splat(0.693121970f));
  }
  p = fmadd(p, f, splat(1));
  return x > -100.f ? vf(vu(p) + (vu(rounded) << 23)) : vf{};
}

// Returns x / (1 + 2^exponent). Unless Exact, the power is a cubic with a relative error of 1e-4.
template <bool Exact = true>
GLISK_INLINE vf logistic(vf x, vf exponent) {
  exponent = vmin(exponent, splat(80));
  if constexpr (Exact) {
    return x / (1.f + vexp2(exponent));
  } else {
    exponent = vmax(exponent, splat(-80));
    const vf rounded = exponent + kRounder;
    const vf f = exponent - (rounded - kRounder);
    vf p = fmadd(f, splat(0.0550089f), splat(0.2422110f));
    p = fmadd(fmadd(p, f, splat(0.6932829f)), f, splat(1));
    return x / (1.f + vf(vu(p) + (vu(rounded) << 23)));
  }
}

// Uses erfc as in Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
GLISK_INLINE vf gelu(vf x) {
  vf z = vabs(x) * 0.707106781f;
  vf t = 1.f / fmadd(z, splat(0.3275911f), splat(1));
  vf p = fmadd(t, splat(1.061405429f), splat(-1.453152027f));
  p = fmadd(p, t, splat(1.421413741f));
  p = fmadd(p, t, splat(-0.284496736f));
  p = fmadd(p, t, splat(0.254829592f));
  vf tail = 0.5f * p * t * vexp2(z * z * -kLog2E);
  return x * (x > 0.f ? 1.f - tail : tail);
}

// Unless Exact, the error is far below what rounding the result to 8 bits adds.
template <Activation kind, bool Exact = true>
GLISK_INLINE vf activate(vf x) {
  constexpr float kTanh = -2 * 0.797884561f * kLog2E;  // (1 + tanh u) / 2 is the logistic of 2u.
  if constexpr (kind == Activation::Silu) {
    return logistic<Exact>(x, x * -kLog2E);
  }
  if constexpr (kind == Activation::QuickGelu) {
    return logistic<Exact>(x, x * (-1.702f * kLog2E));
  }
  if constexpr (kind == Activation::GeluTanh) {
    return logistic<Exact>(x, x * fmadd(x * x, splat(0.044715f * kTanh), splat(kTanh)));
  }
  if constexpr (kind == Activation::Tanh) {
    return logistic(splat(2), x * (-2 * kLog2E)) - 1.f;
  }
  if constexpr (kind == Activation::Gelu && Exact) {
    return gelu(x);
  }
  if constexpr (kind == Activation::Gelu) {  // A fit to the logit of the normal distribution.
    const vf square = vmin(x * x, splat(50));
    const vf slope = fmadd(square, splat(0.001014263f), splat(-0.1067757f));
    return logistic<false>(x, x * fmadd(slope, square, splat(-2.301121f)));
  }
  return x;
}

}  // namespace
}  // namespace glisk
