// The step driver: a parallel loop around the whole network.
#pragma once

#include "fold.h"
#include "loss.h"

namespace sasrec {

inline GradientTotals step_gradients(const Network& network, const Tokens& batch, const Objective& objective,
                                     const Rates& rates, int64_t key, bool bf16, const GradientArrays& out,
                                     int threads, const SpareWork& spare = {}) {
  require(out.dense.size == network.dense_size, "the flat gradient's size");
  require(batch.row_ids || !batch.sequences.tokens, "row ids");
  require(!bf16 || has_bf16(), "this processor has no bf16 products");
  const Index table_rows = network.output.rows * (network.tied ? 1 : 2);
  // Each chunk's slot is cleared and added up, which only pays while slots are small beside the work.
  const Index slot_rows =
      std::min(table_rows, objective.touches(batch.sequences.tokens, batch.sequences.count));
  const bool large_slots = objective.sharing == Sharing::catalogue && slot_rows * network.dim() > 1 << 22;
  // A loss over many items makes every token dearer, and attention a smaller part of a tile's cost.
  const double pair_cost = objective.sharing == Sharing::catalogue || objective.count > 64 ? 0.3 : 1;
  const Schedule schedule(batch.sequences, threads, network.pair_cost() * pair_cost, large_slots,
                          network.span);
  const auto touches = [&](int chunk) {
    return schedule.tokens_in(chunk) +
           objective.touches(schedule.tokens_in(chunk), schedule.sequences_in(chunk));
  };
  std::optional<Folded> folded;
  if (Folded::suits(network, batch.sequences.tokens)) folded.emplace(network, threads);
  const auto through = [&](int chunk, Slot& slot) {
    const Scoring scoring(objective, network.output, slot.table,
                          network.tied ? 0 : int32_t(network.output.rows));
    schedule.visit_chunk(chunk, Purpose::training, [&](Tile& tile) {
      tile.bf16 = bf16;
      Pass pass(folded ? folded->network : network, tile, batch, rates, key);
      pass.backward(slot, Loss(tile, scoring).run(pass.forward(), slot.loss));
    });
    scoring.finish();
  };
  const GradientTotals totals = Gradients::of_thread().collect(schedule.chunks(), threads, out, table_rows,
                                                               network.dim(), touches, through, spare);
  if (folded) folded->unfold(out.dense.data);
  return totals;
}

// Every token's state.
inline void states_forward(const Network& network, const Tokens& batch, const Rates& rates, int64_t key,
                           Out out, int threads) {
  out.exactly(Index(batch.sequences.tokens) * network.dim(), "states");
  require(batch.row_ids || !batch.sequences.tokens, "row ids");
  Schedule(batch.sequences, threads, 0).visit_all(threads, Purpose::inference, [&](const Tile& tile) {
    tile.write(out.data, Pass(network, tile, batch, rates, key).forward(), network.dim());
  });
}

// Runs forward again, which costs less than keeping every activation in memory until now would.
inline Index states_backward(const Network& network, const Tokens& batch, const Rates& rates, int64_t key,
                             In upstream, const GradientArrays& out, int threads) {
  upstream.exactly(Index(batch.sequences.tokens) * network.dim(), "the states' gradient");
  out.dense.exactly(network.dense_size, "the flat gradient's size");
  require(batch.row_ids || !batch.sequences.tokens, "row ids");
  const Schedule schedule(batch.sequences, threads, network.pair_cost(), false, network.span);
  const auto touches = [&](int chunk) { return schedule.tokens_in(chunk); };
  const auto through = [&](int chunk, Slot& slot) {
    schedule.visit_chunk(chunk, Purpose::training, [&](const Tile& tile) {
      Pass pass(network, tile, batch, rates, key);
      pass.forward();
      pass.backward(slot, tile.read(upstream.data, network.dim()));
    });
  };
  return Gradients::of_thread()
      .collect(schedule.chunks(), threads, out, network.output.rows, network.dim(), touches, through)
      .rows;
}

// Each sequence's last state, or zeros for an empty one.
inline void last_states(const Network& network, const Tokens& batch, Out out, int threads) {
  std::fill_n(out.exactly(Index(batch.sequences.count) * network.dim(), "states"), out.size, 0.f);
  Schedule(batch.sequences, threads, 0).visit_all(threads, Purpose::inference, [&](const Tile& tile) {
    Pass(network, tile, batch, Rates{}, 0).write_last(out.data);
  });
}

}  // namespace sasrec
