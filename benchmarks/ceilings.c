// The most that an x86 machine can do: multiplies that touch no memory, and a plain read.
//   cc -O2 -march=native -fopenmp benchmarks/ceilings.c -o /tmp/ceilings && /tmp/ceilings
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512BW__
typedef __m512i Vector;
#else
typedef __m256i Vector;
#endif

enum { STEPS = 2000000, SUMS = 12, VECTORS = (1 << 28) / sizeof(Vector), TRIES = 21 };

#define MULTIPLY(name, instructions)                                            \
  static void name(const Vector* unused) {                                      \
    Vector sums[SUMS] = {0}, x = {3}, products;                                 \
    for (int step = 0; step < STEPS; step++) {                                  \
      _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++) __asm__ volatile( \
          instructions : "+v"(sums[i]), "=&v"(products) : "v"(x));              \
    }                                                                           \
  }
#ifdef __AVX512VNNI__
MULTIPLY(bytes, "vpdpbusd %2, %2, %0")
MULTIPLY(shorts, "vpdpwssd %2, %2, %0")
#else
MULTIPLY(bytes, "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0")
MULTIPLY(shorts, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
#endif

static void read_share(const Vector* vectors) {
  int count = VECTORS / omp_get_num_threads() / 4;
  const Vector* mine = vectors + 4 * count * omp_get_thread_num();
  Vector sum = {0};
  for (int i = 0; i < count; i++) {
    sum ^= mine[i] ^ mine[i + count] ^ mine[i + 2 * count] ^ mine[i + 3 * count];
  }
  __asm__ volatile("" : : "v"(sum));
}

static int ascending(const void* a, const void* b) {
  return *(const double*)a < *(const double*)b ? -1 : 1;
}

static double median_seconds(void (*work)(const Vector*), const Vector* vectors) {
  double seconds[TRIES];
  for (int i = 0; i < TRIES; i++) {
    double start = omp_get_wtime();
#pragma omp parallel
    work(vectors);
    seconds[i] = omp_get_wtime() - start;
  }
  qsort(seconds, TRIES, sizeof *seconds, ascending);
  return seconds[TRIES / 2];
}

int main(void) {
  Vector* vectors =
      memset(aligned_alloc(64, sizeof(Vector) * VECTORS), 1, sizeof(Vector) * VECTORS);
  double billions = 1e-9 * STEPS * SUMS * omp_get_max_threads();
  printf("int8 %.0f GOP/s, int16 %.0f GOP/s, memory %.1f GB/s\n",
         2 * sizeof(Vector) * billions / median_seconds(bytes, vectors),
         sizeof(Vector) * billions / median_seconds(shorts, vectors),
         1e-9 * sizeof(Vector) * VECTORS / median_seconds(read_share, vectors));
}
