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
// order, and then steals from the following shares. A worker stops at a few empty ones in a row and
// only the caller looks at all, so the cost of a run is linear in threads. The caller waits for
// tasks, never for threads: a worker that the system has not scheduled delays nobody unless it is
// in the middle of a task.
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

  // The first threads, which are all that a run bound by memory uses. The others sleep through it.
  struct Decoders {
    int threads;
    std::vector<int> cpus;  // Where they run. If it is empty, anywhere.
  };

  // While this lasts, runs use only the decoders.
  class Decoding {
   public:
    explicit Decoding(Pool& pool);
    ~Decoding();

   private:
    Pool& pool_;
    std::vector<int> caller_cpus_;
  };

  explicit Pool(int threads) : Pool(threads, {threads, {}}) {}
  Pool(int threads, Decoders decoders);
  ~Pool();
  void run(int tasks, Task task, const void* context);
  void hint_prefetch(const char* data, size_t task_bytes, int tasks);
  const char* prefetch_hint_after(int task, int tasks, int thread) const;

  int active() const { return active_.load(std::memory_order_relaxed); }

  const int threads;
  Scratch shared, per_thread;

  struct Run {
    int tasks;
    double seconds;
  };
  std::vector<Run>* trace = nullptr;  // If set, receives each run.

 private:
  // Where workers wait for a run.
  struct alignas(128) Gate {
    std::atomic<uint64_t> epoch{0};
    std::atomic<int> sleepers{0};
    std::condition_variable wake;
  };

  int first_task(int thread, int tasks) const { return int(int64_t(thread) * tasks / active()); }
  void share_out(int tasks, Task task, const void* context);
  void open(Gate& gate);
  void idle(int thread);
  int drain(Share& share, int thread);
  void work(int thread);
  void worker_loop(int thread);
  void wait_for_tasks();

  const Decoders decoders_;
  std::atomic<int> active_;
  std::vector<Share> shares_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  Gate decoders_gate_, others_gate_;
  std::atomic<bool> stopping_{false}, caller_asleep_{false};
  std::mutex mutex_;
  std::condition_variable finish_;
  std::vector<std::thread> workers_;
};

}  // namespace glisk
