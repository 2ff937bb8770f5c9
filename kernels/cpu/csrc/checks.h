// Arrays that know their size, and the checks that every entry point makes before it trusts an index.
#pragma once

#include <stdexcept>
#include <string>

#include "simd.h"

namespace sasrec {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the cpu kernels were given bad input: ") + what);
}

// An empty one stands for an absent argument.
template <class T>
struct Array {
  T* data = nullptr;
  Index size = 0;

  T& operator[](Index i) const { return data[i]; }
  T* exactly(Index expected, const char* what) const { return require(size == expected, what), data; }
  T* optional(Index expected, const char* what) const { return size ? exactly(expected, what) : nullptr; }
  T* at_least(Index expected, const char* what) const { return require(size >= expected, what), data; }
};

using In = Array<const float>;
using Out = Array<float>;
using Ids = Array<const int32_t>;
using Bounds = Array<const int64_t>;

inline const int32_t* check_ids(const int32_t* ids, Index count, Index rows, const char* what) {
  uint32_t largest = 0;
  for (Index i = 0; i < count; ++i) largest = std::max(largest, uint32_t(ids[i]));
  require(!count || (largest < rows && largest <= INT32_MAX), what);
  return ids;
}

inline const uint32_t* as_words(const int32_t* ids) { return reinterpret_cast<const uint32_t*>(ids); }

struct Sequences {
  const int32_t* offsets;
  int count, tokens;

  Sequences(Ids bounds, Index token_count)
      : offsets(bounds.data), count(int(bounds.size - 1)), tokens(int(token_count)) {
    require(bounds.size >= 1 && bounds.size < INT32_MAX && bounds[0] == 0 && bounds[count] == token_count,
            "offsets must run from 0 to the number of tokens");
    require(std::is_sorted(offsets, offsets + bounds.size), "offsets must not fall");
  }

  int length(int s) const { return offsets[s + 1] - offsets[s]; }
};

// Row i is values[starts[i]..ends[i]]. Its values are only ever compared or copied until they are checked.
struct Ragged {
  const int32_t* values = nullptr;
  const int64_t *starts = nullptr, *ends = nullptr;

  Ragged() = default;
  Ragged(Ids all, Bounds from, Bounds to, Index rows)
      : values(all.data), starts(from.optional(rows, "starts")), ends(to.exactly(from.size, "ends")) {
    for (Index i = 0; i < from.size; ++i) {
      require(0 <= starts[i] && starts[i] <= ends[i] && ends[i] <= all.size, "a row lies outside its values");
    }
  }

  explicit operator bool() const { return starts; }
  const int32_t* begin(Index row) const { return values + starts[row]; }
  const int32_t* end(Index row) const { return values + ends[row]; }
  Index length(Index row) const { return ends[row] - starts[row]; }
  // A batch's rows lie anywhere in the log, and a short one is little more than its two ends.
  void prefetch_ends(Index first, Index last) const {
    for (Index row = first; row < last; ++row) prefetch(begin(row)), prefetch(end(row));
  }
  bool sorted_row_has(Index row, int32_t item) const {
    return std::binary_search(begin(row), end(row), item);
  }
};

}  // namespace sasrec
