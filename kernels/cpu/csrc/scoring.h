// Scores of states against rows of the item table that are each token's own, and their gradients: gathers and
// dot products.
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
  // Each [count]. The caller fills `ids` before forward, and `dscores` before backward.
  Ints* const ids;
  Floats *const scores, *const dscores;

  OwnRows(Arena& arena, const ScoredTable& scored, int rows)
      : target(scored),
        count(rows),
        ids(arena.take<Ints>(rows)),
        scores(arena.take<Floats>(rows)),
        dscores(scored.cosine ? arena.take<Floats>(rows) : scores) {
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

  // Backward has two halves, so that only one of the table and its sums has to be in cache at a time. Each
  // covers the first `tokens` lanes. This half adds to `dstates`; it comes first.
  void backward_states(Matrix dstates, int tokens) const {
    const Table table = target.table;
    if (target.cosine) {
      for (int k = 0; k < count; ++k) dscores[k] *= inverse_norms[k];
    }
    for_lane_strips(tokens, [&](int lane, int first, auto width, auto row_part) {
      constexpr int WIDTH = decltype(width)::value;
      Floats dstate[WIDTH] = {};
      for (int k = 0; k < count; ++k) {
        const float slope = dscores[k][lane], *const row = table[ids[k][lane]];
        UNROLL for (int v = 0; v < WIDTH; ++v) dstate[v] += row_part(row, v) * slope;
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) dstates[lane][first + v] += dstate[v];
    });
  }

  void backward_rows(Matrix states, int tokens) const {
    const ScoredTable own = target;
    RowSums& sums = *own.sums;
    for_lane_strips(tokens, [&](int lane, int first, auto width, auto row_part) {
      constexpr int WIDTH = decltype(width)::value;
      Floats state[WIDTH];
      UNROLL for (int v = 0; v < WIDTH; ++v) state[v] = states[lane][first + v];
      for (int k = 0; k < count; ++k) {
        const float slope = dscores[k][lane];
        if (slope == 0) continue;
        Floats* const sum = sums[own.first_row + ids[k][lane]] + first;
        if (own.cosine) {  // which does not change along its row
          const float along = scores[k][lane] * inverse_norms[k][lane], *const row = own.table[ids[k][lane]];
          UNROLL for (int v = 0; v < WIDTH; ++v) sum[v] += (state[v] - row_part(row, v) * along) * slope;
        } else {
          UNROLL for (int v = 0; v < WIDTH; ++v) sum[v] += state[v] * slope;
        }
      }
    });
  }

  // The second half for several vectors together, where `states` starts at the first one's tokens.
  static void backward_rows(Arena& arena, const OwnRows* all, int vectors, Matrix states, int tokens) {
    const ScoredTable target = all->target;
    const Index pairs = Index(vectors) * LANES * all->count, rows = target.table.rows;
    if (target.cosine || !target.sums->whole() || pairs < 4 * rows) {
      for (int v = 0; v < vectors; ++v)
        all[v].backward_rows(states.from(v * LANES), std::min(LANES, tokens - v * LANES));
      return;
    }
    // Each row is met many times, so sorting the pairs by row, to write it once, halves the time.
    struct Pair {
      float slope;
      int32_t token;
    };
    const Arena::Scope scope(arena);
    const int cells = all->count * LANES;
    uint32_t* const starts = arena.zeros<uint32_t>(rows + 2);
    Pair* const sorted = arena.take<Pair>(pairs);
    for (int v = 0; v < vectors; ++v) {
      const int32_t* const ids = reinterpret_cast<const int32_t*>(all[v].ids);
      for (int cell = 0; cell < cells; ++cell) ++starts[ids[cell] + 2];
    }
    std::partial_sum(starts, starts + rows + 2, starts);
    for (int v = 0; v < vectors; ++v) {
      const int32_t* const ids = reinterpret_cast<const int32_t*>(all[v].ids);
      const float* const slopes = reinterpret_cast<const float*>(all[v].dscores);
      for (int cell = 0; cell < cells; ++cell)
        sorted[starts[ids[cell] + 1]++] = {slopes[cell], v * LANES + (cell & (LANES - 1))};
    }
    for_strips(int(states.stride), [&](int first, auto width) {
      constexpr int WIDTH = decltype(width)::value;
      const Matrix sums = target.sums->entries().from(target.first_row, first), from = states.from(0, first);
      for (Index row = 1; row < rows; ++row) {
        Floats sum[WIDTH] = {};
        for (const Pair *pair = sorted + starts[row], *end = sorted + starts[row + 1]; pair < end; ++pair) {
          UNROLL for (int v = 0; v < WIDTH; ++v) sum[v] += from[pair->token][v] * pair->slope;
        }
        UNROLL for (int v = 0; v < WIDTH; ++v) sums[row][v] += sum[v];
      }
    });
  }

 private:
  // Calls body(lane, first vector, vectors, reader of a row's vector v) on strips of each token's features.
  template <class Body>
  ALWAYS_INLINE void for_lane_strips(int tokens, Body body) const {
    const int dim = target.table.dim;
    for (int lane = 0; lane < tokens; ++lane) {
      for_strips(vectors_for(dim), [&](int first, auto width) __attribute__((always_inline)) {
        const int last = width - 1, last_count = std::min(LANES, dim - (first + last) * LANES);
        body(lane, first, width, [=](const float* row, int v) {
          return v < last ? load(row + (first + v) * LANES)
                          : load_first(row + (first + v) * LANES, last_count);
        });
      });
    }
  }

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

}  // namespace sasrec
