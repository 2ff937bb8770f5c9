// Threads. With OpenMP these are torch's own, as both load the same runtime; without it there is one.
// No result depends on which thread takes a task, or on how many turn up.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "memory.h"

namespace sasrec {

// Set in the child of a fork, where OpenMP would wait for ever for the parent's threads.
inline std::atomic<bool> forked{false};

// On a busy machine a team spends its time waiting for a member that is not running, and one thread is
// several times faster. So the time lost that way is tracked, and when it is most of the time, the team is
// rested.
class Crowding {
  using Clock = std::chrono::steady_clock;
  static constexpr double WINDOW = 0.25, REST = 0.5;  // seconds
  // Anything shorter is the ordinary cost of waking a team, not a member that has lost its core.
  static constexpr double STALL = 1e-3;
  double spent = 0, lost = 0, rest_until = 0;

 public:
  static Crowding& of_thread() {
    static thread_local Crowding crowding;
    return crowding;
  }

  static double now() { return std::chrono::duration<double>(Clock::now().time_since_epoch()).count(); }
  bool resting(double time) const { return time < rest_until; }

  // `working` is the time of all tasks together: what one thread would have needed.
  void record(double start, double working) {
    const double end = now();
    spent += end - start;
    const double behind = end - start - working;
    if (behind > STALL || behind < 0) lost += behind;
    if (spent < WINDOW) return;
    if (lost > spent / 2) rest_until = end + REST;
    spent = lost = 0;
  }
};

// A few microseconds of other work, for a thread that would only wait. It says whether there is more.
using SpareWork = std::function<bool()>;

// Calls task(0), ..., task(count - 1), each with its thread's scratch to itself. They are dealt like cards,
// so a task finds in its own core's cache what the same number left in the last loop. A thread that has run
// out takes from the others.
template <class Task>
void parallel_for(Index count, int threads, Task task, [[maybe_unused]] const SpareWork& spare = {}) {
  const auto run = [&](Index index) {
    const FlushDenormals flush;
    const Arena::Scope scope(Arena::of_thread());
    task(index);
  };
#if defined(_OPENMP)
  Crowding& crowding = Crowding::of_thread();
  const double start = count > 1 && threads > 1 && !forked ? Crowding::now() : 0;
  if (start && !crowding.resting(start)) {
    struct alignas(64) Hand {
      std::atomic<Index> next;
    };
    const int hands = int(std::min<Index>(threads, count));
    const Arena::Scope scope(Arena::of_thread());
    Hand* const dealt = Arena::of_thread().take<Hand>(hands);
    for (int hand = 0; hand < hands; ++hand) new (dealt + hand) Hand{{hand}};
    std::atomic<Index> unfinished{count};
    std::exception_ptr failure;
    std::mutex failure_lock;
    double working = 0;
#pragma omp parallel num_threads(threads) reduction(+ : working)
    {
      const double arrival = Crowding::now();
      try {
        for (int turn = 0; turn < hands; ++turn) {
          std::atomic<Index>& next = dealt[(omp_get_thread_num() + turn) % hands].next;
          for (Index index; next < count && (index = next.fetch_add(hands)) < count;) {
            run(index);
            if (spare) --unfinished;
          }
        }
      } catch (...) {
        const std::lock_guard<std::mutex> guard(failure_lock);
        failure = std::current_exception();
      }
      working += Crowding::now() - arrival;
      const FlushDenormals flush;
      for (bool more = bool(spare); more && unfinished;) more = spare();
    }
    crowding.record(start, working);
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  (void)threads;
  for (Index index = 0; index < count; ++index) run(index);
}

// The item tables' rows, cut into tasks. Every loop over a step's rows cuts them alike, so that a row stays
// with one core. A part is whole words of a bitmap, and no result depends on the number of threads.
struct RowParts {
  Index rows = 0, size = 64, count = 0;

  RowParts() = default;
  explicit RowParts(Index all)
      : rows(all), size(std::max<Index>(1, divide_up(all, 64 * 48)) * 64), count(divide_up(all, size)) {}

  Index begin(Index part) const { return part * size; }
  Index end(Index part) const { return std::min(rows, (part + 1) * size); }
};

}  // namespace sasrec
