// The most that an AVX-512 machine can do: multiplies that touch no memory, and a plain read.
//   cc -O2 -march=native -fopenmp benchmarks/ceilings.c -o /tmp/ceilings && /tmp/ceilings
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 2000000, SUMS = 16, LINES = 1 << 22, TRIES = 21 };

#define MULTIPLY(name, instructions)                                            \
  static void name(const __m512i* unused) {                                     \
    __m512i sums[SUMS] = {0}, x = _mm512_set1_epi8(3), products;                \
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

static void read_share(const __m512i* lines) {
  int count = LINES / omp_get_num_threads() / 4;
  const __m512i* mine = lines + 4 * count * omp_get_thread_num();
  __m512i sum = {0};
  for (int i = 0; i < count; i++) {
    sum ^= mine[i] ^ mine[i + count] ^ mine[i + 2 * count] ^ mine[i + 3 * count];
  }
  __asm__ volatile("" : : "v"(sum));
}

static int ascending(const void* a, const void* b) {
  return *(const double*)a < *(const double*)b ? -1 : 1;
}

static double median_seconds(void (*work)(const __m512i*), const __m512i* lines) {
  double seconds[TRIES];
  for (int i = 0; i < TRIES; i++) {
    double start = omp_get_wtime();
#pragma omp parallel
    work(lines);
    seconds[i] = omp_get_wtime() - start;
  }
  qsort(seconds, TRIES, sizeof *seconds, ascending);
  return seconds[TRIES / 2];
}

int main(void) {
  __m512i* lines = memset(aligned_alloc(64, 64L * LINES), 1, 64L * LINES);
  double billions = 1e-9 * STEPS * SUMS * omp_get_max_threads();
  printf("int8 %.0f GOP/s, int16 %.0f GOP/s, memory %.1f GB/s\n",
         128 * billions / median_seconds(bytes, lines),
         64 * billions / median_seconds(shorts, lines),
         64e-9 * LINES / median_seconds(read_share, lines));
}
