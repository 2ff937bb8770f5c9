// Products whose operands are rounded to bf16 and whose sums stay fp32. One instruction takes two steps of a
// product, so each 32-bit lane holds a pair of numbers that are adjacent along the summed dimension.
#pragma once

#include "gemm.h"

#if defined(__AVX512F__) && (defined(__clang__) || __GNUC__ >= 10)
#define SASREC_BF16 1

namespace sasrec {

// Written as assembly so that only these two instructions, and no code around them, need the extension.
// Volatile, or the compiler takes them for harmless and may run them ahead of the test for that extension.
struct Bf16Math {
  static constexpr int STEP = 2;

  static ALWAYS_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // The 32 numbers of `first` and `second`, in that order.
  static ALWAYS_INLINE Floats narrow(Floats first, Floats second) {
    Floats pairs;
    asm volatile("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(second), "v"(first));
    return pairs;
  }

  // Lane i holds first[i] and second[i].
  static ALWAYS_INLINE Floats pair_up(Floats first, Floats second) {
    const Ints order = lane_numbers() * 0x10001 + (LANES << 16);
    return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(narrow(first, second))));
  }

  template <class Parts>
  static ALWAYS_INLINE Floats join_rows(Parts parts) {
    const Floats first = parts(0);
    return pair_up(first, parts(1));
  }

  template <class Parts>
  static ALWAYS_INLINE Floats join_vectors(Parts parts) {
    const Floats first = parts(0);
    return narrow(first, parts(1));
  }

  static Matrix along_rows(Arena& arena, Matrix x, int rows, int vectors);
};

// Pairs adjacent rows of `length` numbers.
inline Matrix pair_rows(Arena& arena, const float* data, Index stride, int rows, int length) {
  const Matrix pairs = Matrix::take(arena, (rows + 1) / 2, vectors_for(length) | 1);
  for (int row = 0; row < rows; row += 2) {
    const float* const first = data + row * stride;
    Floats* out = pairs[row / 2];
    with_flag(row + 1 < rows, [&](auto both) __attribute__((always_inline)) {
      for_vectors(length, [&](Index i, int count) __attribute__((always_inline)) {
        *out++ = Bf16Math::pair_up(load_first(first + i, count),
                                   both ? load_first(first + stride + i, count) : Floats{});
      });
    });
  }
  return pairs;
}

// Pairs adjacent numbers within each row.
inline Matrix pair_columns(Arena& arena, const float* data, Index stride, int rows, int length) {
  const int whole = length / (2 * LANES), rest = length % (2 * LANES);
  const Matrix pairs = Matrix::take(arena, rows, (whole + (rest > 0)) | 1);
  for (int row = 0; row < rows; ++row) {
    const float* in = data + row * stride;
    Floats* const out = pairs[row];
    for (int v = 0; v < whole; ++v, in += 2 * LANES) out[v] = Bf16Math::narrow(load(in), load(in + LANES));
    if (rest > LANES)
      out[whole] = Bf16Math::narrow(load(in), load_first(in + LANES, rest - LANES));
    else if (rest)
      out[whole] = Bf16Math::narrow(load_first(in, rest), Floats{});
  }
  return pairs;
}

inline Matrix Bf16Math::along_rows(Arena& arena, Matrix x, int rows, int vectors) {
  return pair_columns(arena, x.floats(0), x.stride * LANES, rows, vectors * LANES);
}

// The ways in are never inlined, so that a test can see that no other function has these instructions.
NEVER_INLINE void multiply_bf16(Arena& arena, Matrix out, Scalars a, Matrix b, Extent size, Start start) {
  const Arena::Scope scope(arena);
  const Scalars paired =
      a.column_stride == 1
          ? pair_columns(arena, a.data, a.row_stride, size.rows, size.depth).scalars()
          : pair_rows(arena, a.data, a.column_stride, size.depth, size.rows).scalars().transposed();
  for_even_pieces(size.vectors, BLOCK_VECTORS, [&](int vector, int vectors) {
    const Arena::Scope strip_scope(arena);
    const Matrix strip =
        pair_rows(arena, b.from(0, vector).floats(0), b.stride * LANES, size.depth, vectors * LANES);
    const Start own{start.bias, start.addend ? start.addend.from(0, vector) : Rows{}};
    multiply_with<Bf16Math>(out.from(0, vector), paired, strip, {size.rows, (size.depth + 1) / 2, vectors},
                            own);
  });
}

}  // namespace sasrec
#endif
