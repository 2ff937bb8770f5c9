// Scratch memory, and the matrices that live in it.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace sasrec {

#if defined(SASREC_SANITIZE)
constexpr bool SANITIZED = true;
#else
constexpr bool SANITIZED = false;
#endif

constexpr size_t HUGE_PAGE = size_t(2) << 20;

// Asks for huge pages under as much of this memory as they fit. They spare the address translations that
// gathers miss, and spread evenly over the second-level cache. Where the system declines, nothing changes.
inline void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes,
                              [[maybe_unused]] bool in_use) {
#if defined(MADV_HUGEPAGE)
  constexpr int COLLAPSE = 25;  // MADV_COLLAPSE, which older headers lack
  const uintptr_t start = reinterpret_cast<uintptr_t>(data),
                  first = (start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  const uintptr_t last = (start + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, in_use ? COLLAPSE : MADV_HUGEPAGE);
#endif
}

// Every cache line that holds one of these numbers.
ALWAYS_INLINE void prefetch_row(const float* row, Index size) {
  for (Index i = 0; i < size; i += 16) prefetch(row + i);
  prefetch(row + size - 1);
}

// The same by real loads, for many rows in a burst: a processor drops prefetches that it has no room for.
ALWAYS_INLINE void fetch_row(const float* row, Index size) {
  const volatile float* const numbers = row;
  [[maybe_unused]] float unused;
  for (Index i = 0; i < size; i += 16) unused = numbers[i];
  unused = numbers[size - 1];
}

// Uninitialised storage, aligned to a cache line, that only grows.
class Buffer {
  struct Free {
    void operator()(char* p) const { std::free(p); }
  };
  std::unique_ptr<char, Free> bytes;
  size_t capacity = 0;

 public:
  size_t size() const { return capacity; }
  char* data() const { return bytes.get(); }

  // What it held is lost if it has to grow.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity || !bytes) {
      bytes.reset();
      capacity = 0;
      size_t wanted = std::max<size_t>(count * sizeof(T), 1), alignment = 64;
      if (!SANITIZED && wanted >= HUGE_PAGE / 4)
        wanted = divide_up(wanted, HUGE_PAGE) * HUGE_PAGE, alignment = HUGE_PAGE;
      void* memory;
      if (posix_memalign(&memory, alignment, wanted)) throw std::bad_alloc();
      prefer_huge_pages(memory, wanted, false);
      bytes.reset(static_cast<char*>(memory));
      capacity = wanted;
    }
    return reinterpret_cast<T*>(bytes.get());
  }
};

// A thread's stack of scratch memory. It is kept between calls, so it is warm and costs no page faults.
class Arena {
  // Under a sanitizer each piece is on its own, so that an overrun is seen.
  static constexpr size_t BLOCK = SANITIZED ? 0 : 4 * HUGE_PAGE;
  std::vector<Buffer> blocks;
  size_t opened = 0, used = 0;

 public:
  static Arena& of_thread() {
    static thread_local Arena arena;
    return arena;
  }

  template <class T>
  T* take(Index count) {
    const size_t bytes = BLOCK ? (count * sizeof(T) + 63) / 64 * 64 : count * sizeof(T);
    if (!BLOCK || !opened || used + bytes > blocks[opened - 1].size()) {
      if (opened == blocks.size()) blocks.emplace_back();
      if (!BLOCK) blocks[opened] = Buffer();
      blocks[opened].reserve<char>(std::max(bytes, BLOCK));
      if (!BLOCK) std::memset(blocks[opened].data(), 0xFF, bytes);  // NaN, to expose a read before a write
      ++opened;
      used = 0;
    }
    used += bytes;
    return reinterpret_cast<T*>(blocks[opened - 1].data() + used - bytes);
  }

  template <class T>
  T* zeros(Index count) {
    return static_cast<T*>(std::memset(static_cast<void*>(take<T>(count)), 0, count * sizeof(T)));
  }

  // Gives back, at its end, all that was taken during its life.
  class Scope {
    Arena& arena;
    const size_t opened, used;

   public:
    explicit Scope(Arena& owner) : arena(owner), opened(owner.opened), used(owner.used) {}
    Scope(const Scope&) = delete;
    ~Scope() { arena.opened = opened, arena.used = used; }
  };
};

// A matrix read one number at a time, in any layout.
struct Scalars {
  const float* data;
  Index row_stride, column_stride;

  Scalars from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Scalars transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix whose rows are whole aligned vectors.
struct Matrix {
  Floats* data = nullptr;
  Index stride = 0;  // in vectors

  static Matrix take(Arena& arena, Index rows, Index stride) {
    return {arena.take<Floats>(rows * stride), stride};
  }
  static Matrix zeros(Arena& arena, Index rows, Index stride) {
    return {arena.zeros<Floats>(rows * stride), stride};
  }

  explicit operator bool() const { return data; }
  Floats* operator[](Index row) const { return data + row * stride; }
  float* floats(Index row) const { return reinterpret_cast<float*>((*this)[row]); }
  Matrix from(Index row, Index vector = 0) const { return {(*this)[row] + vector, stride}; }
  Scalars scalars() const { return {floats(0), stride * LANES, 1}; }
};

// A row stride of an odd number of cache lines, so that a column spreads over all of the cache's sets.
constexpr Index odd_stride(int vectors) {
  constexpr int per_line = 16 / LANES;
  return (divide_up(vectors, per_line) | 1) * per_line;
}

}  // namespace sasrec
