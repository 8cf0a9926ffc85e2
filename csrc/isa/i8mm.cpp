// 64-bit Arm with the int8 matrix extension: Apple M2, Graviton 3, Snapdragon X and later.
//
// smmla multiplies eight bytes of two tokens by eight bytes of two columns, which is twice the work
// of sdot. With one token half of it is wasted, and the rate is sdot's.
#include "arm.h"

namespace glisk {
namespace {
constexpr int kInterleave = 8;
}
}  // namespace glisk

#include "../ops/kernel_set.h"

namespace glisk {
namespace {

struct MatrixSums {
  using Operands = A8Operands;
  static constexpr int kColumnPairs = kPanel / 2;

  // A vector of sums holds two columns of a token, and then the same two of the next token.
  template <int T, int P, bool>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    static_assert(P == 1 && kZeroPoint == 0);
    constexpr int kTokenPairs = ceil_div(T, 2);
    int32x4_t sums[kTokenPairs][kColumnPairs] = {};
    Prefetcher ahead = f.prefetcher(kPanel * kInterleave, 2);
    GLISK_ROLLED
    for (int k = 0; k < f.depth; k += kInterleave) {
      ahead.advance<2>();
      int8x16_t tokens[kTokenPairs];
      GLISK_UNROLL
      for (int t = 0; t < kTokenPairs; t++) {
        const char* first = f.rows + 2 * t * f.row_bytes + k;
        tokens[t] = vcombine_s8(load<int8x8_t>(first), load<int8x8_t>(first + f.row_bytes));
      }
      GLISK_UNROLL
      for (int c = 0; c < kColumnPairs; c++) {
        const auto weights = load<int8x16_t>(f.panels[0] + k * kPanel + 16 * c);
        GLISK_UNROLL
        for (int t = 0; t < kTokenPairs; t++) {
          sums[t][c] = vmmlaq_s32(sums[t][c], tokens[t], weights);
        }
      }
    }
    GLISK_UNROLL
    for (int t = 0; t < kTokenPairs; t++) {
      GLISK_UNROLL
      for (int c = 0; c < kColumnPairs; c++) {
        const float32x4_t values = vcvtq_f32_s32(sums[t][c]);
        store(out[2 * t] + column + 2 * c, vget_low_f32(values));
        store(out[2 * t + 1] + column + 2 * c, vget_high_f32(values));
      }
    }
  }
};

}  // namespace

extern const KernelSet kI8mm = kernel_set<ByteSums, TiledMicrokernel<MatrixSums>>("i8mm");

}  // namespace glisk
