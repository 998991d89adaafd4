// Sharing a kernel's tasks among threads. A task computes the same whichever thread takes it.
//
// A token needs some hundreds of kernels of ten microseconds each, and waking a sleeping thread
// takes about as long. So these threads, unlike XLA's, spin briefly before they sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>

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
bool spin_until(Ready ready) {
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
    deadline = std::min(deadline, now + std::chrono::milliseconds(1));
    std::this_thread::yield();
  }
}

class alignas(64) Helper {
 public:
  explicit Helper(int tile) {
    std::thread([this, tile] { serve(tile); }).detach();
  }

  void offer(Job* job) {
    job_ = job;
    state_ = kOffered;
    if (asleep_) {
      std::lock_guard lock(mutex_);
      wake_.notify_one();
    }
  }

  // Takes the offer back, or if it was accepted, waits until the helper has left the job.
  void withdraw() {
    if (State offered = kOffered; state_.compare_exchange_strong(offered, kIdle)) return;
    while (!spin_until([this] { return state_ == kIdle; })) continue;
  }

 private:
  enum State { kIdle, kOffered, kWorking };

  void serve(int tile) {
    auto is_offered = [this] { return state_ == kOffered; };
    for (;;) {
      if (!spin_until(is_offered)) {
        std::unique_lock lock(mutex_);
        asleep_ = true;
        if (!is_offered()) wake_.wait(lock);
        asleep_ = false;
      }
      if (State offered = kOffered; state_.compare_exchange_strong(offered, kWorking)) {
        std::fesetenv(&job_->rounding);
        job_->work(tile);
        state_ = kIdle;
      }
    }
  }

  std::atomic<State> state_{kIdle};
  std::atomic<bool> asleep_{false};
  Job* job_ = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Runs a job with the process's helpers, or alone while another caller has them.
inline void run(Job& job, int tiles) {
  static std::atomic<bool> taken;
  static Helper* helpers[kMostTiles];  // never destroyed: their threads last as long as the process
  static int started = 0;
  if (taken.exchange(true, std::memory_order_acquire)) return job.work(0);
  try {
    for (; started < tiles - 1; ++started) helpers[started] = new Helper(started + 1);
  } catch (const std::exception&) {
    tiles = started + 1;  // the system allows no more threads
  }
  for (int n = 0; n < tiles - 1; ++n) helpers[n]->offer(&job);
  job.work(0);
  for (int n = 0; n < tiles - 1; ++n) helpers[n]->withdraw();
  taken.store(false, std::memory_order_release);
}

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

}  // namespace nnjax
