// The sessions' threads.
//
// A token needs some hundreds of kernels of ten microseconds each, and waking a sleeping thread
// takes about as long. So these threads, unlike XLA's, spin briefly before they sleep.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "threads.h"

namespace nnjax {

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

}  // namespace nnjax
