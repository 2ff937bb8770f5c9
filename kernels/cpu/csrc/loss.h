// The last stage: a tile's loss and all of its gradients, in one visit. Logits exist for one strip at a time.
#pragma once

#include <optional>

#include "loss_terms.h"
#include "scoring.h"

namespace sasrec {

enum class Sharing { position, sequence, batch, catalogue };

// Arrays are the whole batch's.
struct Objective {
  LossKind kind;
  Sharing sharing;
  bool cosine;
  float temperature, factor, weight;
  const int32_t *targets, *negatives;
  int count;  // of negatives in a row
  Ragged seen;
  const float* log_q;

  // A bound on the table rows that scoring so many tokens touches.
  Index touches(Index tokens, Index sequences) const {
    if (sharing == Sharing::catalogue) return INT32_MAX;
    return tokens + (sharing == Sharing::position   ? tokens
                     : sharing == Sharing::sequence ? sequences
                                                    : 1) *
                        count;
  }
};

class Loss {
  static constexpr int STRIP_VECTORS = 64 / LANES, BLOCK_ROWS = 96;
  // The most exponentials that a strip keeps until its softmax is known. Past it they are recomputed.
  static constexpr Index MOST_KEPT = 1 << 22;
  // The most numbers of a list's rows that are gathered once for all of its strips, and not for each.
  static constexpr Index MOST_GATHERED = 1 << 18;
  // The most pairs of a token and a negative of its own that wait together for their rows' gradients.
  static constexpr int MOST_PAIRS = 1 << 16;

  const Tile& tile;
  const Objective& objective;
  const ScoredTable target;
  const int dim;
  const Ints* targets;
  Matrix states, states_by_token, dstates, dstates_by_token;
  Floats *positives, *dpositives;
  double total = 0;

 public:
  Loss(const Tile& owner, const Objective& wanted, Table table, RowSums& sums, int32_t first_row)
      : tile(owner), objective(wanted), target{table, wanted.cosine, &sums, first_row}, dim(table.dim) {}

  // Adds the tile's loss to `sum`, and gives the gradient of `hidden` in new scratch.
  Matrix run(Matrix hidden, double& sum) {
    dstates = tile.zeros(dim);
    const Arena::Scope scope(tile.arena);
    const int32_t* const target_ids = tile.gather(objective.targets);
    const bool few = objective.sharing == Sharing::position && objective.count <= 4;
    for (int t = 0; t < tile.tokens; ++t) {
      prefetch(target_ids[t]);
      for (int k = 0; few && k < objective.count; ++k)
        prefetch(objective.negatives[Index(tile.sources[t]) * objective.count + k]);
    }
    targets = reinterpret_cast<const Ints*>(target_ids);
    const Floats* const scales = scale_states(hidden);
    states_by_token = tile.by_token(states, dim);
    dstates_by_token = Matrix::zeros(tile.arena, tile.tokens, states_by_token.stride);
    positives = tile.arena.take<Floats>(tile.vectors);
    dpositives = tile.arena.zeros<Floats>(tile.vectors);

    OwnRows* const wanted = tile.arena.take<OwnRows>(tile.vectors);
    for (int v = 0; v < tile.vectors; ++v) {
      new (wanted + v) OwnRows(tile.arena, target, 1);
      wanted[v].ids[0] = targets[v];
      wanted[v].forward(states_by_token.from(v * LANES));
      positives[v] = wanted[v].scores[0] - log_q(targets[v]);
    }
    score_negatives();
    for (int v = 0; v < tile.vectors; ++v) {
      wanted[v].dscores[0] = dpositives[v];
      wanted[v].backward_states(dstates_by_token.from(v * LANES), tokens_in(v));
      wanted[v].backward_rows(states_by_token.from(v * LANES), tokens_in(v));
    }

    const Matrix gathered = tile.matrix(dim), d = dstates, by_token = dstates_by_token;
    tile.from_tokens(gathered, dim, [=](Index t, Index f, int) { return by_token[t][f / LANES]; });
    tile.for_cells(dim, [=](int f, int v) { d[f][v] += gathered[f][v]; });
    if (scales) unscale_gradient(scales);
    sum += total;
    return dstates;
  }

 private:
  // Temperature and the cosine's norm go into the states, where they cost least.
  const Floats* scale_states(Matrix hidden) {
    states = hidden;
    if (!objective.cosine && objective.temperature == 1) return nullptr;
    states = tile.matrix(dim);
    Floats* const scales = tile.arena.take<Floats>(tile.vectors);
    for (int v = 0; v < tile.vectors; ++v) {
      scales[v] =
          (objective.cosine ? inverse_norm(column_dot(hidden, hidden, v)) : splat(1)) / objective.temperature;
    }
    tile.for_cells(dim, [&](int f, int v) { states[f][v] = hidden[f][v] * scales[v]; });
    return scales;
  }

  void unscale_gradient(const Floats* scales) const {
    const float square = objective.temperature * objective.temperature;
    for (int v = 0; v < tile.vectors; ++v) {
      const Floats along = objective.cosine ? column_dot(states, dstates, v) * square : Floats{};
      for (int f = 0; f < dim; ++f) dstates[f][v] = (dstates[f][v] - states[f][v] * along) * scales[v];
    }
  }

  Floats column_dot(Matrix a, Matrix b, int v) const {
    Floats sum = {};
    for (int f = 0; f < dim; ++f) sum += a[f][v] * b[f][v];
    return sum;
  }

  Floats log_q(Ints ids) const {
    Floats values = {};
    if (objective.log_q) {
      for (int lane = 0; lane < LANES; ++lane) values[lane] = objective.log_q[ids[lane]];
    }
    return values;
  }

  // The terms of vector v, counting only the tile's tokens first..last.
  LossTerms terms(int v, int first, int last) const {
    const Ints token = lane_numbers() + v * LANES;
    const Floats inside = uint32_t(last - first) > Words(token - first) ? splat(objective.weight) : Floats{};
    return {objective.kind, positives[v], targets[v] != 0 ? inside : Floats{}, objective.factor};
  }

  int tokens_in(int v) const { return std::min(LANES, tile.tokens - v * LANES); }

  void prefetch(int32_t item) const {
    target.table.prefetch(item);
    target.sums->prefetch(target.first_row + item);
  }

  void score_negatives() {
    if (objective.sharing == Sharing::position) {
      for_even_pieces(tile.vectors, std::max(1, MOST_PAIRS / LANES / objective.count),
                      [&](int first, int vectors) {
                        const Arena::Scope scope(tile.arena);
                        OwnRows* const rows = tile.arena.take<OwnRows>(vectors);
                        for (int c = 0; c < vectors; ++c)
                          score_own(*new (rows + c) OwnRows(tile.arena, target, objective.count), first + c);
                        OwnRows::backward_rows(tile.arena, rows, vectors, states_by_token.from(first * LANES),
                                               tile.tokens - first * LANES);
                      });
    } else if (objective.sharing == Sharing::sequence) {
      for (int s = 0; s < tile.sequences; ++s) {
        const int32_t* const row = objective.negatives + Index(tile.sequence_ids[s]) * objective.count;
        score_shared(row, tile.offsets[s], tile.offsets[s + 1]);
      }
    } else {
      score_shared(objective.negatives, 0, tile.tokens);
    }
  }

  int sequence_of(int token) const {
    return int(std::upper_bound(tile.offsets, tile.offsets + tile.sequences, token) - tile.offsets) - 1;
  }

  // All but the rows' gradients.
  void score_own(OwnRows& rows, int v) {
    const int count = objective.count, first = v * LANES, tokens = tokens_in(v);
    for_vectors(count, [&](Index k, int present) {
      Floats block[LANES] = {};
      for (int lane = 0; lane < tokens; ++lane) {
        const int32_t* const ids = objective.negatives + Index(tile.sources[first + lane]) * count + k;
        block[lane] =
            load_first(reinterpret_cast<const float*>(ids), present);  // bits alone: nothing computes on them
      }
      transpose(block);
      for (int i = 0; i < present; ++i) rows.ids[k + i] = Ints(block[i]);
    });
    for (int lane = 0; objective.seen && lane < tokens; ++lane) {
      const int sequence = tile.sequence_ids[sequence_of(first + lane)];
      for (int k = 0; k < count; ++k) {
        if (objective.seen.sorted_row_has(sequence, rows.ids[k][lane])) rows.ids[k][lane] = 0;
      }
    }
    rows.forward(states_by_token.from(first));
    const Matrix logits = {rows.dscores, 1};
    for (int k = 0; k < count; ++k) {
      const Floats corrected = objective.log_q ? rows.scores[k] - log_q(rows.ids[k]) : rows.scores[k];
      const Floats real = rows.ids[k] != 0 ? corrected : splat(-INF);
      logits[k][0] = rows.ids[k] != targets[v] ? real : splat(-INF);
    }
    LossTerms lanes = terms(v, 0, tile.tokens);
    lanes.correct(logits, count, lanes.take(logits, count));
    total += lanes.finish(dpositives[v]);
    rows.backward_states(dstates_by_token.from(first), tokens);
  }

  // Tokens first..last against one list of negatives, or with no list, against the catalogue.
  void score_shared(const int32_t* negatives, int first, int last) {
    const Arena::Scope scope(tile.arena);
    int count = int(target.table.rows - 1);
    int32_t* ids = nullptr;
    if (objective.sharing != Sharing::catalogue) {
      ids = tile.arena.take<int32_t>(objective.count);
      count = int(std::remove_copy(negatives, negatives + objective.count, ids, 0) - ids);
      if (objective.seen) std::sort(ids, ids + count);
    }
    const int blocks = ids && Index(count) * dim <= MOST_GATHERED ? int(divide_up(count, BLOCK_ROWS)) : 0;
    SharedRows* const gathered = blocks ? tile.arena.take<SharedRows>(blocks) : nullptr;
    for (int b = 0, row = 0; b < blocks; ++b, row += BLOCK_ROWS)
      new (gathered + b) SharedRows(tile, target, ids + row, std::min(BLOCK_ROWS, count - row), false);
    const int first_vector = first / LANES;
    for_even_pieces(vectors_for(last) - first_vector, STRIP_VECTORS, [&](int skipped, int vectors) {
      const int v = first_vector + skipped;
      const int from = std::max(first, v * LANES), to = std::min(last, (v + vectors) * LANES);
      score_strip({ids, gathered, count, v, vectors, from, to});
    });
    for (int b = 0; b < blocks; ++b) gathered[b].add_to_sums();
  }

  struct Strip {
    const int32_t* ids;
    SharedRows* gathered;
    int count, vector, vectors, first, last;
  };

  void score_strip(const Strip& strip) {
    const Arena::Scope scope(tile.arena);
    const int vectors = strip.vectors, origin = strip.vector * LANES;
    const bool softmax = objective.kind == LossKind::softmax;
    const bool keep = softmax && Index(strip.count) * vectors * LANES <= MOST_KEPT;
    const Matrix kept = Matrix::take(tile.arena, keep ? strip.count : BLOCK_ROWS, vectors);
    const Matrix shifts = Matrix::take(tile.arena, divide_up(strip.count, BLOCK_ROWS), vectors);
    LossTerms* const lanes = tile.arena.take<LossTerms>(vectors);
    for (int c = 0; c < vectors; ++c)
      new (lanes + c) LossTerms(terms(strip.vector + c, strip.first, strip.last));
    // Copied out of the wide tile, so that the products find them close together.
    const Matrix own = Matrix::take(tile.arena, dim, vectors), down = Matrix::zeros(tile.arena, dim, vectors);
    for (int f = 0; f < dim; ++f) std::copy_n(states[f] + strip.vector, vectors, own[f]);

    // A softmax knows its gradients only once it has seen every block, so it makes a second pass.
    for (int pass = 0; pass <= int(softmax); ++pass) {
      for (int row = 0; row < strip.count; row += BLOCK_ROWS) {
        const Arena::Scope block_scope(tile.arena);
        const int count = std::min(BLOCK_ROWS, strip.count - row);
        int32_t catalogue[BLOCK_ROWS];
        if (!strip.ids) std::iota(catalogue, catalogue + count, row + 1);
        const int32_t* const ids = strip.ids ? strip.ids + row : catalogue;
        std::optional<SharedRows> passing;
        SharedRows& rows = strip.gathered ? strip.gathered[row / BLOCK_ROWS]
                                          : passing.emplace(tile, target, ids, count, !strip.ids);
        const Matrix block = kept.from(keep ? row : 0);
        Floats* const shift = shifts[row / BLOCK_ROWS];
        if (!pass || !keep) {
          rows.forward(block, own, vectors);
          mask_block(strip, block, ids, count);
        }
        for (int c = 0; c < vectors; ++c) {
          if (!pass) shift[c] = lanes[c].take(block.from(0, c), count);
          if (pass && !keep) LossTerms::exponentiate(block.from(0, c), count, shift[c]);
          if (pass) lanes[c].correct(block.from(0, c), count, shift[c]);
        }
        if (pass != int(softmax)) continue;
        rows.backward(block, down, vectors, states_by_token.from(origin), strip.first - origin,
                      strip.last - strip.first);
        if (passing) passing->add_to_sums();
      }
    }
    for (int c = 0; c < vectors; ++c) total += lanes[c].finish(dpositives[strip.vector + c]);
    for (int f = 0; f < dim; ++f) {
      for (int c = 0; c < vectors; ++c) dstates[f][strip.vector + c] += down[f][c];
    }
  }

  // Turns scores into logits: less log Q, and -inf for targets and seen items. With those, `ids` are sorted.
  void mask_block(const Strip& strip, Matrix block, const int32_t* ids, int count) const {
    const int origin = strip.vector * LANES;
    if (strip.ids) {
      const Ints* const own = targets + strip.vector;
      const int vectors = strip.vectors;
      for (int k = 0; k < count; ++k) {
        const float correction = objective.log_q ? objective.log_q[ids[k]] : 0;
        const int32_t item = ids[k];
        for (int c = 0; c < vectors; ++c)
          block[k][c] = own[c] != item ? block[k][c] - correction : splat(-INF);
      }
    } else {
      for (int t = strip.first; t < strip.last; ++t) {
        const uint32_t k = uint32_t(targets[t / LANES][t % LANES] - ids[0]);
        if (k < uint32_t(count)) block.floats(k)[t - origin] = -INF;
      }
    }
    if (!objective.seen) return;
    for (int s = sequence_of(strip.first); s < tile.sequences && tile.offsets[s] < strip.last; ++s) {
      const int from = std::max(tile.offsets[s], strip.first), to = std::min(tile.offsets[s + 1], strip.last);
      const int32_t* const end = objective.seen.end(tile.sequence_ids[s]);
      const int32_t* item = std::lower_bound(objective.seen.begin(tile.sequence_ids[s]), end, ids[0]);
      for (int k = 0; item < end && *item <= ids[count - 1]; ++item) {
        if (strip.ids) {
          while (ids[k] < *item) ++k;
        } else {
          k = std::max(*item, ids[0]) - ids[0];
        }
        for (int hit = k; hit < count && ids[hit] == *item; ++hit) {
          std::fill(block.floats(hit) + from - origin, block.floats(hit) + to - origin, -INF);
        }
      }
    }
  }
};

}  // namespace sasrec
