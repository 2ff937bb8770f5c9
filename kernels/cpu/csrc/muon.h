// Muon's move of one matrix. sasrec_fast/ops/definition/muon.py defines it.
#pragma once

#include <cmath>

#include "functions.h"
#include "gemm.h"

namespace sasrec {

struct MuonSettings {
  double rate_factor, a, b, c, smallest_norm;
  int rounds;
};

// A matrix with its shorter side in lanes, so that no product needs a transpose.
class Orthogonaliser {
  Arena& arena = Arena::of_thread();
  const bool wide;
  const int rows, columns, length, width, vectors;
  Matrix x;

 public:
  Orthogonaliser(int row_count, int column_count)
      : wide(row_count < column_count),
        rows(row_count),
        columns(column_count),
        length(std::max(rows, columns)),
        width(std::min(rows, columns)),
        vectors(vectors_for(width)),
        x(Matrix::zeros(arena, length, odd_stride(vectors))) {}

  // Calls body(the number's place in the plain matrix, its copy here).
  template <class Body>
  void for_numbers(Body body) const {
    for (Index r = 0; r < rows; ++r) {
      float* const first = wide ? x.floats(0) + r : x.floats(r);
      if (wide) {
        for (Index c = 0; c < columns; ++c) body(r * columns + c, first[c * x.stride * LANES]);
      } else {
        for (Index c = 0; c < columns; ++c) body(r * columns + c, first[c]);
      }
    }
  }

  void run(const MuonSettings& how) {
    Floats squares = {};
    for_all(length, [&](int r, int v) { squares += x[r][v] * x[r][v]; });
    const float scale = float(1 / std::max<double>(std::sqrt(sum_lanes(squares)), how.smallest_norm));
    for_all(length, [&](int r, int v) { x[r][v] *= scale; });
    const float a = float(how.a), b = float(how.b), c = float(how.c);
    const Matrix gram = Matrix::take(arena, width, x.stride), factor = Matrix::take(arena, width, x.stride);
    Matrix next = Matrix::take(arena, length, x.stride);
    for (int round = 0; round < how.rounds; ++round, std::swap(x, next)) {
      multiply_with<Fp32Math>(gram, x.scalars().transposed(), x, {width, length, vectors}, {});
      multiply_with<Fp32Math>(factor, gram.scalars(), gram, {width, width, vectors}, {});
      for_all(width, [&](int r, int v) { factor[r][v] = b * gram[r][v] + c * factor[r][v]; });
      for (int r = 0; r < width; ++r) factor.floats(r)[r] += a;
      multiply_with<Fp32Math>(next, x.scalars(), factor, {length, width, vectors}, {});
    }
  }

 private:
  template <class Body>
  ALWAYS_INLINE void for_all(int row_count, Body body) const {
    for (int r = 0; r < row_count; ++r) {
      for (int v = 0; v < vectors; ++v) body(r, v);
    }
  }
};

}  // namespace sasrec
