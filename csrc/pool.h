// A persistent thread pool that keeps working when it has fewer cores than threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace glisk {

// Each thread starts on its own contiguous share of the tasks, so it streams through memory in
// order, and then steals from the others'. The caller waits for tasks, never for threads: a worker
// that the system has not scheduled delays nobody unless it is in the middle of a task.
struct Pool {
  using Task = void (*)(const void*, int, int);

  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // end << 32 | next
    // Addresses still to prefetch. They are never read through, so they may be stale.
    std::atomic<uintptr_t> ahead{0}, ahead_end{0};
  };

  struct Scratch {
    std::unique_ptr<char[]> memory;
    size_t bytes = 0;
    char* reserve(size_t wanted);
  };

  explicit Pool(int threads);
  ~Pool();
  void run(int tasks, Task task, const void* context);
  void hint_prefetch(const char* data, size_t task_bytes, int tasks);
  const char* prefetch_hint_after(int task, int tasks, int thread) const;

  const int threads;
  Scratch shared, per_thread;
  std::vector<int>* trace = nullptr;  // If set, receives each run's number of tasks.

 private:
  int first_task(int thread, int tasks) const { return int(int64_t(thread) * tasks / threads); }
  void idle(int thread);
  void work(int thread);
  void worker_loop(int thread);
  void wait_for_tasks();

  std::vector<Share> shares_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> epoch_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false}, caller_asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_, finish_;
  std::vector<std::thread> workers_;
};

}  // namespace glisk
