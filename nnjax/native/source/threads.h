// Sharing a kernel's tasks among threads. A task computes the same whichever thread takes it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdint>

#include <sched.h>

namespace nnjax {

constexpr int kMostTiles = 64;

// Each tile is a stretch of the tasks, so that a thread reads memory in order. A thread that has
// finished its own tile helps with the others, so one that is late or absent delays nothing.
class Job {
 public:
  template <class Task>
  Job(int tiles, int64_t count, const Task& task)
      : tiles_(tiles), task_(&task), call_([](const void* task, int64_t n) {
          (*static_cast<const Task*>(task))(n);
        }) {
    std::fegetenv(&rounding);
    for (int n = 0; n < tiles; ++n) {
      stretches_[n].next.store(count * n / tiles, std::memory_order_relaxed);
      stretches_[n].end = count * (n + 1) / tiles;
    }
  }

  void work(int tile) {
    for (int turn = 0; turn < tiles_; ++turn) {
      auto& [next, end] = stretches_[(tile + turn) % tiles_];
      for (int64_t n; (n = next.fetch_add(1, std::memory_order_relaxed)) < end;) call_(task_, n);
    }
  }

  std::fenv_t rounding;  // the caller's: XLA flushes tiny numbers to zero, and so must all

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };
  int tiles_;
  const void* task_;
  void (*call_)(const void*, int64_t);
  Stretch stretches_[kMostTiles];
};

// Whether `ready` came true within a short time. Between tries, other threads may have the core.
template <class Ready>
bool spin_until(Ready ready, int microseconds = 1000) {
  auto deadline = std::chrono::steady_clock::time_point::max();
  for (;;) {
    for (int n = 0; n < 256; ++n) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    auto now = std::chrono::steady_clock::now();
    if (now > deadline) return false;
    deadline = std::min(deadline, now + std::chrono::microseconds(microseconds));
    sched_yield();
  }
}

// Each library has its own: see own_threads.h and xla_threads.h.
inline void run(Job& job, int tiles);

// Calls task(0) to task(count - 1), on up to `tiles` threads. `cost` is one task's operations.
template <class Task>
void for_each(int64_t tiles, int64_t count, int64_t cost, const Task& task) {
  constexpr int64_t kWorthAThread = 1 << 15;
  tiles = std::min({tiles, count, count * cost / kWorthAThread});
  if (tiles <= 1) {
    for (int64_t n = 0; n < count; ++n) task(n);
  } else {
    Job job(tiles, count, task);
    run(job, tiles);
  }
}

// This thread's own `Memory`, for what is too large for a stack.
template <class Memory>
Memory& scratch() {
  struct Owner {
    Memory* memory = new Memory;
    ~Owner() { delete memory; }
  };
  thread_local Owner own;
  return *own.memory;
}

}  // namespace nnjax
