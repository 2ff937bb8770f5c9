// The most arithmetic that this machine can do: what the benchmarks' shares of peak are shares of.
#pragma once

#include "parallel.h"

namespace sasrec {

// Independent multiply-adds in registers, on every thread at once.
inline double peak_gflops(int threads) {
  constexpr int CHAINS = 12, ROUNDS = 1 << 20, TASKS_EACH = 8;
  Crowding::of_thread() = {};  // a resting team would halve the reading
  const double start = Crowding::now();
  parallel_for(Index(threads) * TASKS_EACH, threads, [](Index) {
    volatile float seed = 0.5f;
    const Floats factor = splat(seed);
    Floats chains[CHAINS];
    UNROLL for (Floats& chain : chains) chain = splat(seed);
    for (int round = 0; round < ROUNDS; ++round) {
      UNROLL for (Floats& chain : chains) chain = chain * factor + factor;
    }
    UNROLL for (const Floats& chain : chains) seed = seed + sum_lanes(chain);
  });
  return 2e-9 * LANES * CHAINS * ROUNDS * TASKS_EACH * threads / (Crowding::now() - start);
}

}  // namespace sasrec
