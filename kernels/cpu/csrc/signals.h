// What counts say about a history's next item, and the bonus that a mixer makes of it.
// ops/definition/signals.py defines both.
#pragma once

#include <cmath>

#include "checks.h"
#include "parallel.h"

namespace sasrec {

class Signals {
  static constexpr int STRENGTHS = 4, DECAYS = 3, EVIDENCE = 16, TRAITS = 6, CONTEXT = 2, HIDDEN = 16;
  static constexpr int INPUTS = EVIDENCE + TRAITS + CONTEXT, VECTORS = 16 / LANES;
  // A task clears an index of the catalogue once, so it takes several histories.
  static constexpr Index TASK_HISTORIES = 64;
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

  Ragged histories;
  Index count, rows;
  Bounds offsets;
  Ids followers;
  In strengths, traits, decays;
  int recent;

  // One history's items with evidence.
  struct Slots {
    const int32_t* of_item;  // 1 + the item's slot, or 0
    int32_t* items;
    Matrix evidence;
    Index size = 0;
    float context[CONTEXT] = {};
  };

 public:
  // `decays` has those of the user's own items, and then those of the followers.
  Signals(Ragged all, Index size, Bounds bounds, Ids items, In weights, In item_traits, In rates, int newest)
      : histories(all),
        count(size),
        rows(bounds.size - 1),
        offsets(bounds),
        followers(items),
        strengths(weights),
        traits(item_traits),
        decays(rates),
        recent(newest) {
    require(rows > 0 && rows < INT32_MAX && recent >= 0, "the followers' offsets");
    strengths.exactly(followers.size * STRENGTHS, "the followers' strengths");
    traits.exactly(rows * TRAITS, "the items' traits");
    decays.exactly(STRENGTHS + DECAYS, "the decays");
  }

  void evidence(Ids candidates, Out found, Out context, int threads) const {
    const Index width = count ? candidates.size / count : 0;
    check_ids(candidates.exactly(count * width, "candidates"), candidates.size, rows,
              "a candidate is out of range");
    found.exactly(candidates.size * EVIDENCE, "the evidence");
    context.exactly(count * CONTEXT, "the context");
    for_histories(threads, [&](Index user, const Slots& slots) {
      std::copy_n(slots.context, CONTEXT, &context[user * CONTEXT]);
      for (Index i = user * width; i < (user + 1) * width; ++i) {
        const Index slot = slots.of_item[candidates[i]];
        for (int v = 0; v < VECTORS; ++v)
          store(&found[i * EVIDENCE + v * LANES], slot ? squashed(slots.evidence[slot - 1][v]) : Floats{});
      }
    });
  }

  // History i may fill the results from room[i] to room[i + 1], and does so up to ends[i].
  void bonuses(In direct, In hidden, In out, Bounds room, Array<int64_t> ends, Array<int32_t> items,
               Out values, int threads) const {
    direct.exactly(EVIDENCE, "the mixer's direct weights");
    const bool deep = hidden.optional((INPUTS + 1) * HIDDEN, "the mixer's hidden weights");
    const float offset = out.exactly(deep * HIDDEN + 1, "the mixer's last weights")[out.size - 1];
    room.exactly(count + 1, "the bonuses' room"), ends.exactly(count, "the bonuses' ends");
    require(std::is_sorted(room.data, room.data + room.size) && room[0] >= 0 && room[count] <= items.size &&
                values.size == items.size,
            "the bonuses' room");
    for_histories(threads, [&](Index user, const Slots& slots) {
      require(slots.size <= room[user + 1] - room[user], "too little room for the bonuses");
      ends[user] = room[user] + slots.size;
      std::copy_n(slots.items, slots.size, items.data + room[user]);
      const auto weights = [&](int input, int v) { return load(&hidden[input * HIDDEN + v * LANES]); };
      Floats shared[VECTORS] = {};
      for (int v = 0; deep && v < VECTORS; ++v) {
        shared[v] = weights(INPUTS, v);
        for (int c = 0; c < CONTEXT; ++c) shared[v] += weights(EVIDENCE + TRAITS + c, v) * slots.context[c];
      }
      for (Index v = 0; v < slots.size * VECTORS; ++v) slots.evidence[0][v] = squashed(slots.evidence[0][v]);
      for_vectors(slots.size, [&](Index first, int present) {
        Floats sums[LANES] = {};
        for (int lane = 0; lane < present; ++lane) {
          const float *const own = slots.evidence.floats(first + lane),
                             *const trait = &traits[Index(slots.items[first + lane]) * TRAITS];
          UNROLL for (int v = 0; v < VECTORS; ++v) {
            sums[lane] += load(own + v * LANES) * load(&direct[v * LANES]);
            if (!deep) continue;
            Floats units[2] = {shared[v]};
            UNROLL for (int i = 0; i < EVIDENCE + TRAITS; ++i) units[i % 2] +=
                weights(i, v) * (i < EVIDENCE ? own[i] : trait[i - EVIDENCE]);
            sums[lane] += max(Floats{}, units[0] + units[1]) * load(&out[v * LANES]);
          }
        }
        store_first(&values[room[user] + first], sum_each(sums) + offset, present);
      });
    });
  }

 private:
  static ALWAYS_INLINE Floats squashed(Floats sum) { return sqrt(sqrt(1 + sum)) - 1; }

  template <class Body>
  void for_histories(int threads, Body body) const {
    parallel_for(divide_up(count, TASK_HISTORIES), threads, [&](Index task) {
      Arena& arena = Arena::of_thread();
      int32_t* const of_item = arena.zeros<int32_t>(rows);
      for (Index user = task * TASK_HISTORIES; user < std::min(count, (task + 1) * TASK_HISTORIES); ++user) {
        const Arena::Scope scope(arena);
        const Slots slots = gather(user, of_item, arena);
        body(user, slots);
        for (Index slot = 0; slot < slots.size; ++slot) of_item[slots.items[slot]] = 0;
      }
    });
  }

  Slots gather(Index user, int32_t* of_item, Arena& arena) const {
    const Index length = histories.length(user), newest = std::min<Index>(length, recent);
    const int32_t* const events = check_ids(histories.begin(user), length, rows, "an item is out of range");
    Index most = length;
    for (Index age = 0; age < newest; ++age) {
      const Index item = events[length - 1 - age], start = offsets[item], end = offsets[item + 1];
      require(0 <= start && start <= end && end <= followers.size,
              "an item's followers lie outside the table");
      check_ids(followers.data + start, end - start, rows, "a follower is out of range");
      most += end - start;
    }
    // One more than needed, so that the next slot can be made ready with no branch, which would mispredict.
    most = std::min(most, rows) + 1;
    Slots slots{of_item, arena.take<int32_t>(most), Matrix::zeros(arena, most, VECTORS)};
    const auto row = [&](int32_t item) {
      const int32_t fresh = !of_item[item];
      slots.items[slots.size] = item;
      slots.size += fresh;
      of_item[item] += fresh * int32_t(slots.size);
      return reinterpret_cast<Four*>(slots.evidence[of_item[item] - 1]);
    };
    const Four rates = *reinterpret_cast<const Four*>(decays.data);
    Four weight = {1, 1, 1, 1};
    Index known = 0;
    for (Index place = length - 1; place >= 0; --place, weight *= rates) {
      if (events[place]) row(events[place])[0] += weight, ++known;
    }
    slots.context[0] = std::log(1.f + known), slots.context[1] = std::log(1.f + slots.size);
    float weights[DECAYS] = {1, 1, 1};
    for (Index age = 0; age < newest; ++age) {
      const Index item = events[length - 1 - age];
      for (Index entry = offsets[item]; entry < offsets[item + 1]; ++entry) {
        const Four strength = reinterpret_cast<const Four*>(strengths.data)[entry];
        Four* const sums = row(followers[entry]) + 1;
        UNROLL for (int d = 0; d < DECAYS; ++d) sums[d] += strength * weights[d];
      }
      for (int d = 0; d < DECAYS; ++d) weights[d] *= decays[STRENGTHS + d];
    }
    return slots;
  }
};

}  // namespace sasrec
