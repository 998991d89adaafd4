// Training's threads, which are XLA's own.
//
// In a training step XLA runs independent operations side by side, and spreads its large loops over
// its pool. Threads beside that pool would fight it for the cores. So a kernel's helpers are tasks
// in the pool. They linger for a moment, since the next kernel comes sooner than a thread wakes.
#pragma once

#include "edge.h"
#include "threads.h"

namespace nnjax {

class Helpers {
 public:
  void run(Job& job, int tiles) {
    for (Board& board : boards_) {
      if (board.taken.exchange(true)) continue;
      board.tiles = tiles;
      board.seats = 1;
      board.job = &job;
      ++posted_;
      while (count_ < tiles - 1 && summon()) continue;
      job.work(0);
      board.job = nullptr;
      while (!spin_until([&] { return board.visitors == 0; })) continue;
      board.taken = false;
      return;
    }
    job.work(0);
  }

 private:
  static constexpr int kLinger = 100;  // microseconds

  // Where a job is posted. It outlives the job, which a helper reads only as a visitor.
  struct alignas(64) Board {
    std::atomic<bool> taken;
    std::atomic<Job*> job;
    std::atomic<int> visitors, seats;
    int tiles;
  };

  bool summon() {
    auto task = [](void* self) { static_cast<Helpers*>(self)->help(); };
    XLA_FFI_ThreadPool_Schedule_Args order{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                           current_frame->ctx, task, this};
    ++count_;
    XLA_FFI_Error* error = current_frame->api->XLA_FFI_ThreadPool_Schedule(&order);
    if (!error) return true;
    --count_;  // this program has no pool
    XLA_FFI_Error_Destroy_Args end{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    current_frame->api->XLA_FFI_Error_Destroy(&end);
    return false;
  }

  void help() {
    std::fenv_t own;
    std::fegetenv(&own);
    for (;;) {
      const uint64_t seen = posted_;
      for (Board& board : boards_) {
        if (board.job) visit(board);
      }
      if (spin_until([&] { return posted_ != seen; }, kLinger)) continue;
      --count_;
      if (posted_ == seen) break;
      ++count_;  // a job came just now, and counted on this helper
    }
    std::fesetenv(&own);
  }

  static void visit(Board& board) {
    ++board.visitors;
    if (Job* job = board.job) {
      std::fesetenv(&job->rounding);
      job->work(board.seats++ % board.tiles);
    }
    --board.visitors;
  }

  Board boards_[8];
  std::atomic<uint64_t> posted_;
  std::atomic<int> count_;  // of the helpers that are in the pool, waiting or at work
};

inline void run(Job& job, int tiles) {
  static Helpers helpers;
  helpers.run(job, tiles);
}

}  // namespace nnjax
