// Vectors of the widest kind that this build's instruction set has. Nothing else names an instruction set,
// but for the bf16 products.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE inline __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

namespace sasrec {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Index = std::ptrdiff_t;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t UnalignedWords __attribute__((vector_size(4 * LANES), aligned(4)));

constexpr float INF = std::numeric_limits<float>::infinity();

constexpr Index divide_up(Index n, Index by) { return (n + by - 1) / by; }
constexpr int vectors_for(Index n) { return int(divide_up(n, LANES)); }

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }
ALWAYS_INLINE Floats load(const float* p) { return *reinterpret_cast<const UnalignedFloats*>(p); }
ALWAYS_INLINE Words load(const uint32_t* p) { return *reinterpret_cast<const UnalignedWords*>(p); }
ALWAYS_INLINE void store(float* p, Floats x) { *reinterpret_cast<UnalignedFloats*>(p) = x; }
ALWAYS_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

template <int... I>
constexpr Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
ALWAYS_INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, LANES>{}); }

// The first `count` lanes, 1 to LANES. Memory past them is not touched, and the other lanes load as 0.
ALWAYS_INLINE Floats load_first(const float* p, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, __m256i(lane_numbers() < count));
#else
  if (count == LANES) return load(p);
  return Floats{p[0], count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, 0};
#endif
}

ALWAYS_INLINE void store_first(float* p, Floats x, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, __mmask16((1u << count) - 1), x);
#else
  if (count == LANES) return store(p, x);
  for (int lane = 0; lane < count; ++lane) p[lane] = x[lane];
#endif
}

// The lanes from `skipped` on, which is 0 to LANES - 1, with the first of them at p.
ALWAYS_INLINE Floats load_last(const float* p, int skipped) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16(0xFFFF << skipped), p - skipped);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p - skipped, __m256i(lane_numbers() >= skipped));
#else
  if (!skipped) return load(p);
  return Floats{0, skipped < 2 ? p[0] : 0, skipped < 3 ? p[2 - skipped] : 0, p[3 - skipped]};
#endif
}

ALWAYS_INLINE void store_last(float* p, Floats x, int skipped) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p - skipped, __mmask16(0xFFFF << skipped), x);
#else
  if (!skipped) return store(p, x);
  for (int lane = skipped; lane < LANES; ++lane) p[lane - skipped] = x[lane];
#endif
}

// GCC takes a loop of bare prefetches for one with no effect, and deletes it.
ALWAYS_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

// a * b + c, rounded the same way wherever it is written. The compiler fuses plain arithmetic as it likes.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF) || defined(__aarch64__)
  UNROLL for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

// a in the lanes whose bit is set, and b in the others.
ALWAYS_INLINE Floats where(unsigned lanes, Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_mask_blend_ps(__mmask16(lanes), b, a);
#else
  return (Words(1 << lane_numbers()) & lanes) != 0 ? a : b;
#endif
}

// b where either is NaN, as x86 has it.
ALWAYS_INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

ALWAYS_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLL for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// 2 sqrt(x) + addend for a finite x, to two roundings. The doubling spares Newton's step a product, and the
// divider, which is slow, stays free for a division beside it.
ALWAYS_INLINE Floats twice_sqrt_plus(Floats x, Floats addend) {
#if defined(__AVX512F__)
  const Floats inverse = _mm512_maskz_rsqrt14_ps(0xFFFF, max(splat(0x1p-126f), x)), root = x * inverse;
  return multiply_add(root, multiply_add(-root, inverse, splat(3)), addend);
#else
  return multiply_add(sqrt(x), splat(2), addend);
#endif
}

// 2^x for x up to 0, from near_zero(f), which is 2^f for f from -1/2 to 1/2. NaN stays NaN. From -127 down it
// is exactly 0, as long as denormals are flushed.
template <class NearZero>
ALWAYS_INLINE Floats exp2_from(Floats x, NearZero near_zero) {
#if defined(__AVX512DQ__)
  const Floats fraction = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, near_zero(fraction), x - fraction);
#else
  // Adding this rounds to a whole number, and leaves that number's exponent field in the low bits.
  constexpr float ROUNDER = 0x1.8p23f + 127;
  x = max(splat(-127), x);
  const Floats rounded = x + ROUNDER;
  return near_zero(x - (rounded - ROUNDER)) * Floats(Words(rounded) << 23);
#endif
}

// One bit for each lane in which a > b.
ALWAYS_INLINE unsigned lanes_above(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return unsigned(_mm256_movemask_ps(Floats(a > b)));
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return unsigned(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

// The even (ODD = 0) or odd elements of a, then of b. An element is one lane, taken within each group of
// four (UNIT = 1), or a whole group (UNIT = 4): the two kinds of shuffle that are single fast instructions.
template <int UNIT, int ODD>
constexpr int alternate_source(int lane) {
  const int span = UNIT == 1 ? 4 : LANES, within = lane % span, half = span / 2;
  return (within >= half) * LANES + lane - within + (within % half / UNIT * 2 + ODD) * UNIT + lane % UNIT;
}

template <int UNIT, int ODD, int... I>
ALWAYS_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, alternate_source<UNIT, ODD>(I)...);
#else
  return __builtin_shuffle(a, b, Ints{alternate_source<UNIT, ODD>(I)...});
#endif
}

template <int UNIT, int ODD>
ALWAYS_INLINE Floats alternate(Floats a, Floats b) {
  return alternate<UNIT, ODD>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Transposes the N x N elements of x[0], x[STEP], ...
template <int UNIT, int N, int STEP>
ALWAYS_INLINE void transpose_elements(Floats* x) {
  UNROLL for (int round = 1; round < N; round *= 2) {
    Floats next[N];
    UNROLL for (int i = 0; i < N / 2; ++i) {
      next[i] = alternate<UNIT, 0>(x[2 * i * STEP], x[(2 * i + 1) * STEP]);
      next[N / 2 + i] = alternate<UNIT, 1>(x[2 * i * STEP], x[(2 * i + 1) * STEP]);
    }
    UNROLL for (int i = 0; i < N; ++i) x[i * STEP] = next[i];
  }
}

ALWAYS_INLINE void transpose(Floats (&x)[LANES]) {
  UNROLL for (int group = 0; group < LANES; group += 4) transpose_elements<1, 4, 1>(x + group);
  if constexpr (LANES > 4) {
    UNROLL for (int lane = 0; lane < 4; ++lane) transpose_elements<4, LANES / 4, 4>(x + lane);
  }
}

// Element i of the result is the sum of the N elements of x[i].
template <int UNIT, int N>
ALWAYS_INLINE Floats sum_elements(const Floats* x) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    const Floats a = sum_elements<UNIT, N / 2>(x), b = sum_elements<UNIT, N / 2>(x + N / 2);
    return alternate<UNIT, 0>(a, b) + alternate<UNIT, 1>(a, b);
  }
}

// Lane i of the result is the sum of x[i]'s lanes.
ALWAYS_INLINE Floats sum_each(const Floats* x) {
  Floats groups[LANES / 4];
  UNROLL for (int group = 0; group < LANES / 4; ++group) groups[group] = sum_elements<1, 4>(x + 4 * group);
  return sum_elements<4, LANES / 4>(groups);
}

ALWAYS_INLINE float sum_lanes(Floats x) {
  Floats copies[LANES];
  UNROLL for (Floats& copy : copies) copy = x;
  return sum_each(copies)[0];
}

// Notes whether any vector that it is shown holds a NaN or an infinity.
struct FiniteCheck {
  Words bits = {};  // of zeros, or of a NaN

  ALWAYS_INLINE Floats see(Floats x) { return bits |= Words(x * 0), x; }
  bool failed() const { return sum_lanes(Floats(bits)) != 0; }
};

// Calls body(first, count) on each vector's worth of 0..n.
template <class Body>
ALWAYS_INLINE void for_vectors(Index n, Body body) {
  Index first = 0;
  for (; first + LANES <= n; first += LANES) body(first, LANES);
  if (first < n) body(first, int(n - first));
}

// Calls body(first, width) on strips of 4, 2 or 1 of the vectors 0..n. The width is a compile-time constant,
// so that a strip's running sums stay in registers and hide each other's latency.
template <class Body>
ALWAYS_INLINE void for_strips(int n, Body body) {
  int first = 0;
  if constexpr (REGISTERS >= 32) {
    for (; first + 4 <= n; first += 4) body(first, std::integral_constant<int, 4>{});
  }
  for (; first + 2 <= n; first += 2) body(first, std::integral_constant<int, 2>{});
  if (first < n) body(first, std::integral_constant<int, 1>{});
}

// Calls body(flag) with the flag as a compile-time constant, which keeps it out of the body's loops.
template <class Body>
ALWAYS_INLINE void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// While one of these lives, numbers too small to be normal count as zero. They are many times slower, and
// Adam's moments decay into them.
class FlushDenormals {
#if defined(__SSE2__)
  const unsigned before = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#else
 public:
  FlushDenormals() {}
#endif
};

}  // namespace sasrec
