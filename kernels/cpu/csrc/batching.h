// Batches from stored histories. spec/packed.py and ops/definition/sampling.py define them.
#pragma once

#include "checks.h"
#include "loss.h"

namespace sasrec {

enum class PositionOrder { end, start, reversed };

struct PackForm {
  int max_len;
  PositionOrder order;
  bool attended;  // whether leading pads become a token
  int first_position;
};

// Each has room for at least the tokens. With `targets`, a history's last event is a target only.
struct PackArrays {
  Array<int32_t> items, positions, row_ids, offsets, targets;
  Out key_bias;
};

// Gives the number of tokens, and the longest sequence.
inline std::pair<Index, int> pack(const Ragged& histories, Index count, PackForm form, bool with_targets,
                                  Index first_row, const PackArrays& out) {
  require(form.max_len > 0 && (histories || !count), "the histories");
  out.offsets.at_least(count + 1, "room for offsets")[0] = 0;
  Index room = std::min({out.items.size, out.positions.size, out.row_ids.size, Index(INT32_MAX)});
  if (with_targets) room = std::min(room, out.targets.size);
  if (form.attended) room = std::min(room, out.key_bias.size);
  Index at = 0;
  int longest = 0;
  histories.prefetch_ends(0, count);
  for (Index s = 0; s < count; ++s) {
    const int length = int(std::clamp<Index>(histories.length(s) - with_targets, 0, form.max_len));
    const int pad = form.attended && length < form.max_len;
    require(at + pad + length <= room, "room for tokens");
    const uint32_t first_id = uint32_t((first_row + s) * form.max_len);
    for (int i = 0; i < pad + length; ++i) out.row_ids[at + i] = int32_t(first_id + uint32_t(i));
    if (form.attended) std::fill_n(&out.key_bias[at], pad + length, 0.f);
    if (pad) {
      out.items[at] = out.positions[at] = 0;
      out.key_bias[at] = float(std::log(double(form.max_len - length)));
      if (with_targets) out.targets[at] = 0;
      ++at;
    }
    const int32_t* const events = length ? histories.end(s) - with_targets - length : nullptr;
    const int direction = form.order == PositionOrder::reversed ? -1 : 1;
    const int oldest = form.order == PositionOrder::end ? form.max_len - length
                       : direction < 0                  ? length - 1
                                                        : 0;
    for (int i = 0; i < length; ++i) {
      out.items[at + i] = events[i];
      out.positions[at + i] = events[i] ? form.first_position + oldest + direction * i : 0;
    }
    if (with_targets && length) std::copy_n(events + 1, length, &out.targets[at]);
    out.offsets[s + 1] = int32_t(at += length);
    longest = std::max(longest, pad + length);
  }
  return {at, longest};
}

class Negatives {
  Draws draws;
  int count;
  int32_t items;
  Ragged seen;
  Ids pool;

 public:
  Negatives(int64_t key, int per_row, int32_t catalogue, const Ragged& seen_items, Ids drawn_from)
      : draws(key, NEGATIVES_SITE), count(per_row), items(catalogue), seen(seen_items), pool(drawn_from) {
    require(count > 0 && items > 0 && pool.size <= UINT32_MAX, "what negatives are drawn from");
  }

  void draw(const Sequences& sequences, Ids row_ids, Sharing sharing, Index first_row, Array<int32_t> out,
            int threads) const {
    const bool own = sharing == Sharing::position, batch = sharing == Sharing::batch;
    out.exactly(Index(own ? sequences.tokens : batch ? 1 : sequences.count) * count, "room for negatives");
    row_ids.exactly(sequences.tokens, "row ids");
    const Index groups = batch ? 1 : sequences.count,
                size = divide_up(groups, std::clamp<Index>(out.size / 1024, 1, 8 * threads));
    parallel_for(groups ? divide_up(groups, size) : 0, threads, [&](Index task) {
      const Index last = std::min(groups, (task + 1) * size);
      if (seen && !batch) seen.prefetch_ends(task * size, last);
      for (Index s = task * size; s < last; ++s) {
        const Index first = own ? sequences.offsets[s] : s, rows = own ? sequences.length(int(s)) : 1;
        uint32_t* const bits = reinterpret_cast<uint32_t*>(out.data) + first * count;
        const uint32_t columns = uint32_t(count);  // a copy, which the stores below cannot change
        for (Index row = 0; row < rows; ++row) {
          const uint32_t start = draws.row(uint32_t(own ? row_ids[first + row] : batch ? 0 : first_row + s));
          for (Index k = 0; k < columns; ++k)
            bits[row * columns + k] = mix(start + uint32_t(k) * COLUMN_STEP);
        }
        const Ids members = seen && !batch ? Ids{seen.begin(s), seen.length(s)} : Ids{};
        if (pool.size)
          from_pool(bits, rows * count, members);
        else
          from_unseen(bits, rows * count, members);
      }
    });
  }

 private:
  static uint32_t below(uint32_t bits, uint32_t limit) { return uint32_t(uint64_t(bits) * limit >> 32); }

  // Both of these turn random bits into items, in place.
  void from_pool(uint32_t* bits, Index size, Ids members) const {
    for (Index i = 0; i < size; ++i) bits[i] = uint32_t(pool[below(bits[i], uint32_t(pool.size))]);
    if (!members.size) return;
    // All of the binary searches advance together, with no branch to mispredict.
    const Arena::Scope scope(Arena::of_thread());
    Index* const found = Arena::of_thread().zeros<Index>(size);
    for (Index left = members.size, half; (half = left / 2); left -= half) {
      for (Index i = 0; i < size; ++i) found[i] += half * (members[found[i] + half] <= int32_t(bits[i]));
    }
    for (Index i = 0; i < size; ++i) bits[i] *= members[found[i]] != int32_t(bits[i]);
  }

  void from_unseen(uint32_t* bits, Index size, Ids members) const {
    const Index unseen = items - members.size;
    if (unseen <= 0) return void(std::fill_n(bits, size, 0));
    for (Index i = 0; i < size; ++i) bits[i] = below(bits[i], uint32_t(unseen));
    // Seen item j pushes an answer up by one if no more unseen items than that answer lie below it.
    const auto unseen_below = [&](Index j) { return uint32_t(members[j]) - 1 - uint32_t(j); };
    Arena& arena = Arena::of_thread();
    const Arena::Scope scope(arena);
    if (members.size * size > LANES * (unseen + 2 * size)) {  // then listing the unseen items once is cheaper
      uint32_t* const listed = arena.take<uint32_t>(unseen);
      for (Index j = 0, at = 0; at < unseen; ++j) {
        const Index end = j < members.size ? std::min<Index>(unseen, unseen_below(j)) : unseen;
        for (; at < end; ++at) listed[at] = uint32_t(at + 1 + j);
      }
      for (Index i = 0; i < size; ++i) bits[i] = listed[bits[i]];
      return;
    }
    uint32_t* const limits = arena.take<uint32_t>(members.size);
    for (Index j = 0; j < members.size; ++j) limits[j] = unseen_below(j);
    Words* const wanted = arena.zeros<Words>(vectors_for(size));
    if (size) std::memcpy(wanted, bits, size * sizeof(uint32_t));
    for_strips(vectors_for(size), [&](int first, auto width) {
      constexpr int WIDTH = decltype(width)::value;
      Words found[WIDTH];
      UNROLL for (int v = 0; v < WIDTH; ++v) found[v] = wanted[first + v] + 1;
      for (Index j = 0; j < members.size; ++j) {
        UNROLL for (int v = 0; v < WIDTH; ++v) found[v] =
            wanted[first + v] >= limits[j] ? found[v] + 1 : found[v];
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) wanted[first + v] = found[v];
    });
    if (size) std::memcpy(bits, wanted, size * sizeof(uint32_t));
  }
};

}  // namespace sasrec
