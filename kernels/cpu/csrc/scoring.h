// Scores of states against rows of the item table, and their gradients, in two shapes: rows of each token's own
// (gathers and dot products), and rows that many tokens share (matrix products).
#pragma once

#include "embed.h"

namespace sasrec {

// As torch's normalize, so that a row of zeros scores 0.
ALWAYS_INLINE Floats inverse_norm(Floats square) { return 1 / max(splat(1e-12f), sqrt(square)); }

// The table that is scored, and where its rows' gradients go.
struct ScoredTable {
  Table table;
  bool cosine;
  RowSums* sums;
  int32_t first_row;  // of this table, among the rows of `sums`
};

// `count` rows for each of one vector of tokens.
class OwnRows {
  const ScoredTable& target;
  int count;
  Floats* inverse_norms = nullptr;

 public:
  Ints* const ids;       // [count]: for the caller to fill
  Floats* const scores;  // [count]

  OwnRows(Arena& arena, const ScoredTable& scored, int rows)
      : target(scored), count(rows), ids(arena.take<Ints>(rows)), scores(arena.take<Floats>(rows)) {
    if (target.cosine) inverse_norms = arena.take<Floats>(rows);
  }

  // `states` is [token][feature], from this vector's first token.
  void forward(Matrix states) {
    for (int k = 0; k < count; ++k) {
      scores[k] = dots(k, [=](int lane, Index f, Floats) { return states[lane][f / LANES]; });
      if (!target.cosine) continue;
      inverse_norms[k] = inverse_norm(dots(k, [](int, Index, Floats row) { return row; }));
      scores[k] *= inverse_norms[k];
    }
  }

  // Adds to `dstates`, for the first `tokens` lanes. Overwrites `dscores`.
  void backward(Arena& arena, Matrix states, Matrix dstates, Floats* dscores, int tokens) const {
    const Arena::Scope scope(arena);
    const Table table = target.table;
    Floats** const sums = arena.take<Floats*>(count);
    if (target.cosine) {
      for (int k = 0; k < count; ++k) dscores[k] *= inverse_norms[k];
    }
    for (int lane = 0; lane < tokens; ++lane) {
      for (int k = 0; k < count; ++k) sums[k] = (*target.sums)[target.first_row + ids[k][lane]];
      for_strips(int(states.stride), [&](int first, auto width) {
        constexpr int WIDTH = decltype(width)::value;
        const int last_count = std::min(LANES, table.dim - (first + WIDTH - 1) * LANES);
        Floats state[WIDTH], dstate[WIDTH];
        UNROLL for (int v = 0; v < WIDTH; ++v) state[v] = states[lane][first + v], dstate[v] = Floats{};
        for (int k = 0; k < count; ++k) {
          const float slope = dscores[k][lane];
          if (slope == 0) continue;
          const float* const row = table[ids[k][lane]] + first * LANES;
          // A cosine does not change along its row.
          const float along = target.cosine ? scores[k][lane] * inverse_norms[k][lane] : 0;
          Floats* const sum = sums[k] + first;
          UNROLL for (int v = 0; v < WIDTH; ++v) {
            const Floats values = v < WIDTH - 1 ? load(row + v * LANES) : load_first(row + v * LANES, last_count);
            dstate[v] += values * slope;
            sum[v] += (state[v] - values * along) * slope;
          }
        }
        UNROLL for (int v = 0; v < WIDTH; ++v) dstates[lane][first + v] += dstate[v];
      });
    }
  }

 private:
  template <class Other>
  ALWAYS_INLINE Floats dots(int k, Other other) const {
    const Table table = target.table;
    Floats sums[LANES] = {};
    const int32_t* const rows = reinterpret_cast<const int32_t*>(ids + k);
    for_vectors(table.dim, [&](Index f, int present) __attribute__((always_inline)) {
      UNROLL for (int lane = 0; lane < LANES; ++lane) {
        const Floats values = load_first(table[rows[lane]] + f, present);
        sums[lane] += values * other(lane, f, values);
      }
    });
    return sum_each(sums);
  }
};

// A block of rows that a strip of tokens shares.
class SharedRows {
  const Tile& tile;
  const ScoredTable& target;
  const int32_t* ids;
  int count;
  bool in_place;
  Matrix copies;
  float* inverse_norms = nullptr;
  Scalars rows;

 public:
  // `consecutive` ids are read where they lie, and their sums, which must be `whole`, are written in place.
  SharedRows(const Tile& owner, const ScoredTable& scored, const int32_t* row_ids, int size, bool consecutive)
      : tile(owner), target(scored), ids(row_ids), count(size), in_place(consecutive && !scored.cosine) {
    const Table table = target.table;
    rows = {table[ids[0]], table.dim, 1};
    if (in_place) return;
    copies = Matrix::take(tile.arena, count, vectors_for(table.dim));
    rows = copies.scalars();
    for (int k = 0; k < count; ++k) {
      for_vectors(table.dim, [&](Index f, int n) { copies[k][f / LANES] = load_first(table[ids[k]] + f, n); });
    }
    if (!target.cosine) return;
    inverse_norms = row_dots(copies, copies);
    for (int k = 0; k < count; k += LANES) store(inverse_norms + k, inverse_norm(load(inverse_norms + k)));
    for (int k = 0; k < count; ++k) {
      for (int v = 0; v < copies.stride; ++v) copies[k][v] *= inverse_norms[k];
    }
  }

  // `states` is [feature][token] and `scores` [row][token], both from the strip's first vector.
  void forward(Matrix scores, Matrix states, int vectors) const {
    tile.multiply(scores, rows, states, {count, target.table.dim, vectors});
  }

  // Adds to `dstates` [feature][token]. Only tokens first..first + tokens of the strip have gradients.
  void backward(Matrix dscores, Matrix dstates, int vectors, Matrix states_by_token, int first, int tokens) const {
    tile.multiply(dstates, rows.transposed(), dscores, {target.table.dim, count, vectors}, {nullptr, dstates});
    const int width = int(states_by_token.stride);
    const Matrix drows = in_place ? target.sums->entries().from(target.first_row + ids[0]) : Matrix::take(tile.arena, count, width);
    const Start start{nullptr, in_place ? drows : Matrix{}};
    tile.multiply(drows, dscores.scalars().from(0, first), states_by_token.from(first), {count, tokens, width}, start);
    if (in_place) return;
    const float* const along = target.cosine ? row_dots(drows, copies) : nullptr;
    for (int k = 0; k < count; ++k) {
      Floats* const sum = (*target.sums)[target.first_row + ids[k]];
      for (int v = 0; v < width; ++v) {
        sum[v] += along ? (drows[k][v] - copies[k][v] * along[k]) * inverse_norms[k] : drows[k][v];
      }
    }
  }

 private:
  float* row_dots(Matrix a, Matrix b) const {
    float* const dots = tile.arena.zeros<float>(count + LANES);
    add_lane_sums(dots, count, [&](Index k) {
      Floats sum = {};
      for (int v = 0; v < a.stride; ++v) sum += a[k][v] * b[k][v];
      return sum;
    });
    return dots;
  }
};

}  // namespace sasrec
