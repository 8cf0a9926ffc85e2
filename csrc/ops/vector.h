// Vector types and the operations that need no intrinsics. Define GLISK_LANES first.
//
// Everything under ops/ has internal linkage and is compiled once per instruction set. It uses
// no standard library templates, whose instances the linker would share between sets.
#pragma once

#include "../kernels.h"

namespace glisk {
namespace {

constexpr int kLanes = GLISK_LANES;
constexpr int kPanelVectors = kPanel / kLanes;

typedef float vf __attribute__((vector_size(kWordBytes * kLanes)));
typedef int32_t vi __attribute__((vector_size(kWordBytes * kLanes)));
typedef uint32_t vu __attribute__((vector_size(kWordBytes * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

#if GLISK_LANES == 4
#define GLISK_EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif GLISK_LANES == 8
#define GLISK_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define GLISK_EACH_LANE(f)                                                                       \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#endif

#define GLISK_NOINLINE __attribute__((noinline))
#define GLISK_UNROLL _Pragma("GCC unroll 24")
#define GLISK_ROLLED _Pragma("GCC unroll 1")

template <class T = vf>
GLISK_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
GLISK_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

GLISK_INLINE void copy_floats(void* to, const float* from, int count) {
  __builtin_memcpy(to, from, kWordBytes * count);
}

GLISK_INLINE void zero_floats(float* to, int count) { __builtin_memset(to, 0, kWordBytes * count); }

// Returns scratch memory with room for `count` floats for each thread.
GLISK_INLINE float* thread_floats(Pool& pool, size_t count) {
  return reinterpret_cast<float*>(thread_scratch(pool, kWordBytes * count));
}

template <class T>
GLISK_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GLISK_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

// Fetches memory into the second-level cache.
GLISK_INLINE void prefetch(const void* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
  }
}

#define GLISK_INDEX(lane) lane
constexpr vi kLaneIndices = {GLISK_EACH_LANE(GLISK_INDEX)};

#define GLISK_SAME(lane) x
GLISK_INLINE vf splat(float x) { return vf{GLISK_EACH_LANE(GLISK_SAME)}; }
GLISK_INLINE vi splat_word(int32_t x) { return vi{GLISK_EACH_LANE(GLISK_SAME)}; }
GLISK_INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
GLISK_INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }
GLISK_INLINE vf vabs(vf x) { return vf(vi(x) & 0x7fffffff); }

// Makes lane i trade places with lane i ^ Bit.
template <int Bit>
GLISK_INLINE vf swap_lanes(vf x) {
#define GLISK_PARTNER(lane) (lane ^ Bit)
#ifdef __clang__
  return __builtin_shufflevector(x, x, GLISK_EACH_LANE(GLISK_PARTNER));
#else
  return __builtin_shuffle(x, vi{GLISK_EACH_LANE(GLISK_PARTNER)});
#endif
}

template <int Bit = kLanes / 2>
GLISK_INLINE float sum_lanes(vf x) {
  if constexpr (Bit == 0) {
    return x[0];
  } else {
    return sum_lanes<Bit / 2>(x + swap_lanes<Bit>(x));
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>{}) for a run-time n in [1, Max].
template <int Max, class Body>
GLISK_INLINE void with_count(int n, const Body& body) {
  if constexpr (Max == 1) {
    body(Count<1>{});
  } else if (n == Max) {
    body(Count<Max>{});
  } else {
    with_count<Max - 1>(n, body);
  }
}

// Calls body(Count<int(activation)>{}), so that each activation is compiled on its own.
template <class Body>
GLISK_INLINE void with_activation(Activation activation, const Body& body) {
  with_count<kActivations>(int(activation) + 1,
                           [&](auto n) { body(Count<decltype(n)::value - 1>{}); });
}

// Calls body(task, thread) for each task in [0, tasks).
template <class Body>
void parallel_for(Pool& pool, int tasks, const Body& body) {
  auto call = [](const void* context, int task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(pool, tasks, call, &body);
}

// Calls body(row, thread) for each row, in tasks big enough (a microsecond) to be worth sharing.
template <class Body>
void parallel_rows(Pool& pool, int rows, int columns, const Body& body) {
  int rows_per_task = max(ceil_div(2048, max(columns, 1)), rows / (8 * active_threads(pool)));
  parallel_for(pool, ceil_div(rows, rows_per_task), [&](int task, int thread) {
    for (int row = task * rows_per_task; row < min(rows, (task + 1) * rows_per_task); row++) {
      body(row, thread);
    }
  });
}

}  // namespace
}  // namespace glisk
