// Each item's strongest followers. sasrec_fast/signals/transitions.py defines them, with the same bits.
#pragma once

#include <array>
#include <utility>

#include "checks.h"
#include "parallel.h"

namespace sasrec {

// Item i of a block has the events at places[bounds[i]..bounds[i + 1]]. Each place has as many neighbours as
// `before` and `after` say. A neighbour at distance d adds nearness[d - 1] to its count on that side.
struct FollowerCounter {
  Ids events;
  Bounds places;
  Ids before, after;
  Bounds bounds;
  Ids nearness;
  In scales, discounts;  // from an item's whole numbers to its counts; for each item of the catalogue

  // Item i's go to room[i] and on, best first. Each has three sums: later, earlier and next.
  void strongest(Bounds room, Array<int32_t> lengths, Array<int32_t> followers, Out sums, int threads) const {
    const Index count = scales.size;
    check(bounds, count, places.size), check(room, count, followers.size);
    before.exactly(places.size, "before"), after.exactly(places.size, "after");
    lengths.exactly(count, "lengths"), sums.exactly(3 * followers.size, "sums");
    // A task clears an index of the catalogue once, so there are few.
    const Index tasks = std::min<Index>(count, 4 * std::max(threads, 1));
    parallel_for(tasks, threads, [&](Index task) {
      int32_t* const slots = Arena::of_thread().zeros<int32_t>(discounts.size);
      std::vector<Tally> tallies;
      for (Index item = task; item < count; item += tasks) {
        tally(item, slots, tallies);
        const float scale = scales[item];
        for (Tally& each : tallies) each.order = order_of(each, scale);
        const auto kept = tallies.begin() + std::min<Index>(tallies.size(), room[item + 1] - room[item]);
        const auto better = [](const Tally& a, const Tally& b) { return a.order < b.order; };
        std::nth_element(tallies.begin(), kept, tallies.end(), better);
        std::sort(tallies.begin(), kept, better);
        lengths[item] = int32_t(kept - tallies.begin());
        for (Index rank = 0, entry = room[item]; rank < lengths[item]; ++rank, ++entry) {
          followers[entry] = tallies[rank].item;
          for (int side = 0; side < 3; ++side) sums[3 * entry + side] = tallies[rank].sums[side] * scale;
        }
      }
    });
  }

  enum Side { LATER, EARLIER, NEXT };
  struct Tally {
    uint64_t order;
    int32_t item;
    std::array<uint32_t, 3> sums;
  };

  static void check(Bounds offsets, Index count, Index last) {
    offsets.exactly(count + 1, "offsets");
    require(
        offsets[0] == 0 && offsets[count] == last && std::is_sorted(offsets.data, offsets.data + count + 1),
        "offsets must rise from 0 to the number of entries");
  }

  // `slots` is all 0 before and after.
  void tally(Index item, int32_t* slots, std::vector<Tally>& tallies) const {
    tallies.clear();
    const auto sums_at = [&](Index place) -> std::array<uint32_t, 3>& {
      const int32_t neighbour = events[place];
      require(0 <= neighbour && neighbour < discounts.size, "an item is out of range");
      if (!slots[neighbour])
        tallies.push_back({0, neighbour, {}}), slots[neighbour] = int32_t(tallies.size());
      return tallies[slots[neighbour] - 1].sums;
    };
    for (Index i = bounds[item]; i < bounds[item + 1]; ++i) {
      const Index place = places[i], back = before[i], ahead = after[i];
      require(0 <= std::min(back, ahead) && std::max(back, ahead) <= nearness.size && back <= place &&
                  place < events.size - ahead,
              "a neighbour lies outside the events");
      for (Index d = 1; d <= back; ++d) sums_at(place - d)[EARLIER] += nearness[d - 1];
      for (Index d = 1; d <= ahead; ++d) sums_at(place + d)[LATER] += nearness[d - 1];
      if (ahead) sums_at(place + 1)[NEXT] += nearness[0];
    }
    for (const Tally& each : tallies) slots[each.item] = 0;
  }

  // Falling merit, to 11 bits, and then the item.
  uint64_t order_of(const Tally& each, float scale) const {
    // Volatile, so that no fused multiply-add rounds these otherwise than numpy.
    const volatile float later = each.sums[LATER] * scale, earlier = each.sums[EARLIER] * scale;
    const float merit = (later + earlier / 2) * discounts[each.item];
    uint32_t bits;
    std::memcpy(&bits, &merit, sizeof bits);
    return uint64_t(~bits >> 12 & 0x7FFFF) << 32 | uint32_t(each.item);
  }
};

}  // namespace sasrec
