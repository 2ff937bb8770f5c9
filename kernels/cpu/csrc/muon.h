// Muon's move of one matrix. sasrec_fast/ops/definition/muon.py defines it.
#pragma once

#include <cmath>

#include "functions.h"
#include "tile.h"

namespace sasrec {

struct MuonSettings {
  double rate_factor, a, b, c, smallest_norm;
  int rounds;
};

// A matrix with its shorter side in lanes, so that no product needs a transpose.
class Orthogonaliser {
  Arena& arena = Arena::of_thread();
  Tile tile;  // whose tokens are the plain matrix's rows
  const bool wide;
  const int rows, columns, length, width, vectors;
  Matrix x;

 public:
  Orthogonaliser(int row_count, int column_count, bool bf16)
      : tile(arena, Purpose::inference, nullptr, row_count),
        wide(row_count < column_count),
        rows(row_count),
        columns(column_count),
        length(std::max(rows, columns)),
        width(std::min(rows, columns)),
        vectors(vectors_for(width)),
        x(Matrix::take(arena, length, odd_stride(vectors))) {
    tile.bf16 = bf16;
  }

  // Both visit the plain matrix once: read(place, count) gives a vector, and write(place, count, vector).
  template <class Read>
  void fill(Read read) const {
    const auto at = [&](Index r, Index c, int count) { return read(r * columns + c, count); };
    if (wide) return tile.from_tokens(x, columns, at);
    for (Index r = 0; r < rows; ++r)
      for_vectors(columns, [&](Index c, int count) { x[r][c / LANES] = at(r, c, count); });
  }

  template <class Write>
  void drain(Write write) const {
    const auto at = [&](Index r, Index c, int count, Floats move) { write(r * columns + c, count, move); };
    if (wide) return tile.to_tokens(x, columns, at);
    for (Index r = 0; r < rows; ++r)
      for_vectors(columns, [&](Index c, int count) { at(r, c, count, x[r][c / LANES]); });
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
      tile.multiply(gram, x.scalars().transposed(), x, {width, length, vectors});
      tile.multiply(factor, gram.scalars(), gram, {width, width, vectors});
      for_all(width, [&](int r, int v) { factor[r][v] = b * gram[r][v] + c * factor[r][v]; });
      for (int r = 0; r < width; ++r) factor.floats(r)[r] += a;
      tile.multiply(next, x.scalars(), factor, {length, width, vectors});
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
