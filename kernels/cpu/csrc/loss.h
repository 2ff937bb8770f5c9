// The last stage: a tile's loss and all of its gradients, in one visit. Logits exist for one strip at a time.
#pragma once

#include <optional>

#include "loss_terms.h"
#include "shared_rows.h"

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

// What the tiles of one chunk share. Negatives for a whole batch are gathered once here.
struct Scoring {
  const Objective& objective;
  const ScoredTable target;
  std::optional<SharedList> common;

  Scoring(const Objective& wanted, Table table, RowSums& sums, int32_t first_row)
      : objective(wanted), target{table, wanted.cosine, &sums, first_row} {
    if (objective.sharing == Sharing::batch) common.emplace(list(0));
  }
  Scoring(const Scoring&) = delete;

  SharedList list(Index row) const {
    const bool softmax = objective.kind == LossKind::softmax;
    return {Arena::of_thread(), target,  objective.negatives + row * objective.count,
            objective.count,    softmax, objective.log_q};
  }

  // After the last tile.
  void finish() const {
    if (common) common->add_to_sums();
  }
};

class Loss {
  // A strip has a bit of one word for each of its tokens.
  static constexpr int STRIP_VECTORS = 64 / LANES, BLOCK_ROWS = SharedRows::MOST;
  // The most exponentials that a strip keeps until its softmax is known. Past it they are recomputed.
  static constexpr Index MOST_KEPT = 1 << 22;
  // The most pairs of a token and a negative of its own that wait together for their rows' gradients.
  static constexpr int MOST_PAIRS = 1 << 16;

  const Tile& tile;
  const Scoring& scoring;
  const Objective& objective = scoring.objective;
  const ScoredTable& target = scoring.target;
  const int dim;
  const Ints* targets;
  Matrix states, states_by_token, dstates, dstates_by_token;
  Floats *positives, *dpositives;
  double total = 0;

 public:
  Loss(const Tile& owner, const Scoring& shared) : tile(owner), scoring(shared), dim(target.table.dim) {}

  // Adds the tile's loss to `sum`, and gives the gradient of `hidden` in new scratch.
  Matrix run(Matrix hidden, double& sum) {
    dstates = tile.zeros(dim);
    const Arena::Scope scope(tile.arena);
    const int32_t* const target_ids = tile.gather(objective.targets);
    const bool few = objective.sharing == Sharing::position && objective.count <= 4;
    for (int t = 0; t < tile.tokens; ++t) {
      fetch(target_ids[t]);
      for (int k = 0; few && k < objective.count; ++k)
        fetch(objective.negatives[Index(tile.sources[t]) * objective.count + k]);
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

  void fetch(int32_t item) const {
    target.table.fetch(item);
    target.sums->fetch(target.first_row + item);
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
        const Arena::Scope scope(tile.arena);
        const SharedList list = scoring.list(tile.sequence_ids[s]);
        score_shared(&list, tile.offsets[s], tile.offsets[s + 1]);
        list.add_to_sums();
      }
    } else {
      score_shared(scoring.common ? &*scoring.common : nullptr, 0, tile.tokens);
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
  void score_shared(const SharedList* list, int first, int last) {
    const int first_vector = first / LANES, count = list ? list->count : int(target.table.rows - 1);
    for_even_pieces(vectors_for(last) - first_vector, STRIP_VECTORS, [&](int skipped, int vectors) {
      const int v = first_vector + skipped;
      const int from = std::max(first, v * LANES), to = std::min(last, (v + vectors) * LANES);
      score_strip({list, count, v, vectors, from, to});
    });
  }

  struct Strip {
    const SharedList* list;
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
    const uint64_t* const barred = strip.list ? barred_tokens(strip) : nullptr;

    // A softmax knows its gradients only once it has seen every block, so it makes a second pass.
    for (int pass = 0; pass <= int(softmax); ++pass) {
      for (int row = 0; row < strip.count; row += BLOCK_ROWS) {
        const Arena::Scope block_scope(tile.arena);
        const int count = std::min(BLOCK_ROWS, strip.count - row);
        int32_t catalogue[BLOCK_ROWS];
        if (!strip.list) std::iota(catalogue, catalogue + count, row + 1);
        const int32_t* const ids = strip.list ? strip.list->ids() + row : catalogue;
        SharedRows* const gathered = strip.list ? strip.list->block_at(row) : nullptr;
        std::optional<SharedRows> passing;
        SharedRows& rows =
            gathered ? *gathered : passing.emplace(tile.arena, target, ids, count, !strip.list);
        const Matrix block = kept.from(keep ? row : 0);
        Floats* const shift = shifts[row / BLOCK_ROWS];
        if (!pass || !keep) {
          rows.forward(tile, block, own, vectors);
          strip.list ? mask_list(strip, block, row, count, barred)
                     : mask_catalogue(strip, block, row + 1, count);
        }
        for (int c = 0; c < vectors; ++c) {
          if (!pass) shift[c] = lanes[c].take(block.from(0, c), count);
          if (pass && !keep) LossTerms::exponentiate(block.from(0, c), count, shift[c]);
          if (pass) lanes[c].correct(block.from(0, c), count, shift[c]);
        }
        if (pass != int(softmax)) continue;
        rows.backward(tile, block, down, vectors, states_by_token.from(origin), strip.first - origin,
                      strip.last - strip.first);
        if (passing) passing->add_to_sums();
      }
    }
    for (int c = 0; c < vectors; ++c) total += lanes[c].finish(dpositives[strip.vector + c]);
    for (int f = 0; f < dim; ++f) {
      for (int c = 0; c < vectors; ++c) dstates[f][strip.vector + c] += down[f][c];
    }
  }

  // Calls body(sequence of the batch, first token, last), counting from the strip's first vector.
  template <class Body>
  void for_sequences(const Strip& strip, Body body) const {
    const int origin = strip.vector * LANES;
    for (int s = sequence_of(strip.first); s < tile.sequences && tile.offsets[s] < strip.last; ++s) {
      body(tile.sequence_ids[s], std::max(tile.offsets[s], strip.first) - origin,
           std::min(tile.offsets[s + 1], strip.last) - origin);
    }
  }

  // For each row of the list, a bit for each token of the strip that has it as its target or has seen it.
  const uint64_t* barred_tokens(const Strip& strip) const {
    const SharedList list = *strip.list;
    uint64_t* const marks = tile.arena.zeros<uint64_t>(list.count + 1);
    for_sequences(strip, [&](int sequence, int from, int to) {
      for (int t = from; t < to; ++t)
        list.mark(marks, targets[strip.vector + t / LANES][t % LANES], uint64_t(1) << t);
      if (!objective.seen) return;
      const uint64_t tokens = ~uint64_t(0) >> (64 - (to - from)) << from;
      std::for_each(objective.seen.begin(sequence), objective.seen.end(sequence),
                    [&](int32_t item) { list.mark(marks, item, tokens); });
    });
    return marks + 1;
  }

  // These two turn a block's scores into logits, with -inf for targets and seen items.
  static void mask_list(const Strip& strip, Matrix block, int row, int count, const uint64_t* barred) {
    for (int c = 0; c < strip.vectors; ++c) {
      const SharedList list = *strip.list;
      for (int k = 0; k < count; ++k) {
        block[k][c] = where(unsigned(barred[row + k] >> c * LANES), splat(-INF),
                            block[k][c] + list.correction(row + k));
      }
    }
  }

  void mask_catalogue(const Strip& strip, Matrix block, int32_t first_item, int count) const {
    const auto bar = [&](int32_t item, int from, int to) {
      const uint32_t k = uint32_t(item) - uint32_t(first_item);
      if (k < uint32_t(count)) std::fill(block.floats(k) + from, block.floats(k) + to, -INF);
      return k < uint32_t(count);
    };
    for_sequences(strip, [&](int sequence, int from, int to) {
      for (int t = from; t < to; ++t) bar(targets[strip.vector + t / LANES][t % LANES], t, t + 1);
      if (!objective.seen) return;
      const int32_t* const end = objective.seen.end(sequence);
      const int32_t* item = std::lower_bound(objective.seen.begin(sequence), end, first_item);
      while (item < end && bar(*item, from, to)) ++item;
    });
  }
};

}  // namespace sasrec
