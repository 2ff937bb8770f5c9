// Threads. With OpenMP these are torch's own, as both load the same runtime; without it there is one.
// No result depends on which thread takes a task, or on how many turn up.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>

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

// Calls task(0), ..., task(count - 1), in order of starting, each with its thread's scratch to itself.
template <class Task>
void parallel_for(Index count, int threads, Task task) {
  const auto run = [&](Index index) {
    const FlushDenormals flush;
    const Arena::Scope scope(Arena::of_thread());
    task(index);
  };
#if defined(_OPENMP)
  Crowding& crowding = Crowding::of_thread();
  const double start = count > 1 && threads > 1 && !forked ? Crowding::now() : 0;
  if (start && !crowding.resting(start)) {
    std::atomic<Index> next{0};
    std::exception_ptr failure;
    std::mutex failure_lock;
    double working = 0;
#pragma omp parallel num_threads(threads) reduction(+ : working)
    {
      const double arrival = Crowding::now();
      try {
        for (Index index; (index = next++) < count;) run(index);
      } catch (...) {
        const std::lock_guard<std::mutex> guard(failure_lock);
        failure = std::current_exception();
      }
      working += Crowding::now() - arrival;
    }
    crowding.record(start, working);
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  (void)threads;
  for (Index index = 0; index < count; ++index) run(index);
}

}  // namespace sasrec
