// Scores of states against rows of the item table that many tokens share, and their gradients: matrix
// products.
#pragma once

#include "scoring.h"

namespace sasrec {

// A block of rows that one or more strips of tokens share.
class SharedRows {
  static constexpr int AHEAD = 6;  // rows

  Arena& arena;
  const ScoredTable& target;
  const int32_t* ids;
  int count;
  bool in_place, has_gradient = false;
  Matrix copies, drows;
  float* inverse_norms = nullptr;
  Scalars rows;

 public:
  static constexpr int MOST = 96;

  // `consecutive` ids are read where they lie, and their sums, which must be `whole`, are written in place.
  SharedRows(Arena& scratch, const ScoredTable& scored, const int32_t* row_ids, int size, bool consecutive)
      : arena(scratch), target(scored), ids(row_ids), count(size), in_place(consecutive && !scored.cosine) {
    const Table table = target.table;
    rows = {table[ids[0]], table.dim, 1};
    if (in_place) return;
    copies = Matrix::take(arena, count, vectors_for(table.dim));
    drows = Matrix::take(arena, count, copies.stride);
    rows = copies.scalars();
    for (int k = 0; k < count; ++k) {
      if (k + AHEAD < count) table.prefetch(ids[k + AHEAD]);
      for_vectors(table.dim,
                  [&](Index f, int n) { copies[k][f / LANES] = load_first(table[ids[k]] + f, n); });
    }
    if (!target.cosine) return;
    inverse_norms = row_dots(copies, copies);
    for (int k = 0; k < count; k += LANES) store(inverse_norms + k, inverse_norm(load(inverse_norms + k)));
    for (int k = 0; k < count; ++k) {
      for (int v = 0; v < copies.stride; ++v) copies[k][v] *= inverse_norms[k];
    }
  }

  // `states` is [feature][token] and `scores` [row][token], both from the strip's first vector.
  void forward(const Tile& tile, Matrix scores, Matrix states, int vectors) const {
    tile.multiply(scores, rows, states, {count, target.table.dim, vectors});
  }

  // Adds to `dstates` [feature][token]. Only tokens first..first + tokens of the strip have gradients.
  void backward(const Tile& tile, Matrix dscores, Matrix dstates, int vectors, Matrix states_by_token,
                int first, int tokens) {
    tile.multiply(dstates, rows.transposed(), dscores, {target.table.dim, count, vectors},
                  {nullptr, dstates});
    if (in_place) drows = target.sums->entries().from(target.first_row + ids[0]);
    const Start start{nullptr, in_place || has_gradient ? drows : Matrix{}};
    tile.multiply(drows, dscores.scalars().from(0, first), states_by_token.from(first),
                  {count, tokens, int(states_by_token.stride)}, start);
    has_gradient = true;
  }

  // After the last strip's backward.
  void add_to_sums() const {
    if (in_place || !has_gradient) return;
    const float* const along = target.cosine ? row_dots(drows, copies) : nullptr;
    for (int k = 0; k < count; ++k) {
      if (k + AHEAD < count) target.sums->prefetch(target.first_row + ids[k + AHEAD]);
      Floats* const sum = (*target.sums)[target.first_row + ids[k]];
      for (int v = 0; v < drows.stride; ++v) {
        sum[v] += along ? (drows[k][v] - copies[k][v] * along[k]) * inverse_norms[k] : drows[k][v];
      }
    }
  }

 private:
  float* row_dots(Matrix a, Matrix b) const {
    float* const dots = arena.zeros<float>(count + LANES);
    add_lane_sums(dots, count, [&](Index k) {
      Floats sum = {};
      for (int v = 0; v < a.stride; ++v) sum += a[k][v] * b[k][v];
      return sum;
    });
    return dots;
  }
};

// The negatives that some tokens share, less the zeros, in blocks.
class SharedList {
  // The most numbers of its rows that are gathered once for all strips of tokens, and not for each.
  static constexpr Index MOST_GATHERED = 1 << 18;

  // Places count from 1, so that 0 ends a chain. Each chain has the places of items with the same low bits.
  int32_t *items, *next, *chains;
  uint32_t low_bits = 0;
  float* corrections;
  SharedRows* gathered = nullptr;

 public:
  int count = 0;

  // In a softmax, an item that was drawn n times is worth one whose logit is higher by log n: `merge` does
  // that.
  SharedList(Arena& arena, const ScoredTable& target, const int32_t* drawn, Index draws, bool merge,
             const float* log_q)
      : items(arena.zeros<int32_t>(draws + 1)),
        next(arena.zeros<int32_t>(draws + 1)),
        corrections(arena.zeros<float>(draws + 1)) {
    while (low_bits + 1 < std::min(8 * draws, target.table.rows)) low_bits += low_bits + 1;
    chains = arena.zeros<int32_t>(Index(low_bits) + 1);
    int32_t* const times = arena.zeros<int32_t>(draws + 1);
    for (const int32_t* item = drawn; item < drawn + draws; ++item) {
      if (!*item) continue;
      int32_t place = merge ? chains[*item & low_bits] : 0;
      while (place && items[place] != *item) place = next[place];
      if (!place)
        items[place = ++count] = *item, next[count] = std::exchange(chains[*item & low_bits], count);
      ++times[place];
    }
    for (int place = 1; place <= count; ++place) {
      if (log_q) corrections[place] = -log_q[items[place]];
      if (times[place] > 1) corrections[place] += std::log(float(times[place]));
    }
    if (Index(count) * target.table.dim > MOST_GATHERED) return;
    gathered = arena.take<SharedRows>(divide_up(count, SharedRows::MOST));
    for (int row = 0; row < count; row += SharedRows::MOST)
      new (block_at(row))
          SharedRows(arena, target, ids() + row, std::min(SharedRows::MOST, count - row), false);
  }

  const int32_t* ids() const { return items + 1; }
  float correction(int row) const { return corrections[row + 1]; }  // what its logit gets added
  SharedRows* block_at(int row) const { return gathered ? gathered + row / SharedRows::MOST : nullptr; }

  // Sets `bits` in marks[1 + row] for the item's rows, if it has any. The item may be any number.
  ALWAYS_INLINE void mark(uint64_t* marks, int32_t item, uint64_t bits) const {
    int32_t place = chains[item & low_bits];
    do {  // even for place 0: a branch on a first miss is often mispredicted
      marks[place] |= bits & -uint64_t(items[place] == item);
    } while ((place = next[place]));
  }

  // After the last strip's backward.
  void add_to_sums() const {
    for (int row = 0; gathered && row < count; row += SharedRows::MOST) block_at(row)->add_to_sums();
  }
};

}  // namespace sasrec
