#include "pool.h"

#include <chrono>

namespace glisk {
namespace {

// Long enough to bridge the gap between two kernels, short enough to free the core between steps.
constexpr auto kWorkerSpin = std::chrono::microseconds(200);
constexpr auto kCallerSpin = std::chrono::microseconds(100);

// Whether `ready` came true within `time`. Idle workers yield as they spin, or with more threads
// than cores a decode step takes three times as long. The caller must not: beside other busy
// programs it would lose a whole time slice at every kernel, which doubles a step.
template <class Ready>
bool spin(const Ready& ready, std::chrono::microseconds time, bool yielding) {
  auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int i = 0; i < 96; i++) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("isb");
#endif
    }
    if (yielding) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

char* Pool::Scratch::at_least(size_t wanted) {
  if (wanted > bytes || !memory) {
    memory.reset();
    bytes = 0;
    memory.reset(new char[wanted + 64]);
    bytes = wanted;
  }
  return memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) & 63);
}

Pool::Pool(int count) : threads(count), shares_(count) {
  for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    epoch_++;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int tasks, Task task, const void* context) {
  if (trace) trace->push_back(tasks);
  if (tasks <= 1 || threads == 1) {
    for (int index = 0; index < tasks; index++) task(context, index, 0);
    return;
  }
  task_ = task;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (uint64_t thread = 0; thread < uint64_t(threads); thread++) {
    uint64_t begin = thread * tasks / threads, end = (thread + 1) * tasks / threads;
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  epoch_++;
  if (sleepers_ > 0) {
    { std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }
  work(0);
  wait_for_tasks();
}

void Pool::wait_for_tasks() {
  auto finished = [this] { return unfinished_ == 0; };
  if (spin(finished, kCallerSpin, false)) return;
  std::unique_lock lock(mutex_);
  caller_asleep_ = true;
  finish_.wait(lock, finished);
  caller_asleep_ = false;
}

// A late worker may claim a task of a later run than the one that woke it. That is safe because it
// reads task_ only after the claim, and no run can end while one of its tasks is not yet counted.
void Pool::work(int thread) {
  auto open = [](uint64_t range) { return uint32_t(range) < uint32_t(range >> 32); };
  int finished = 0;
  for (int i = 0; i < threads; i++) {
    auto& range = shares_[(thread + i) % threads].range;
    while (open(range.load(std::memory_order_relaxed))) {
      uint64_t claim = range.fetch_add(1, std::memory_order_acquire);
      if (!open(claim)) break;
      task_(context_, int(uint32_t(claim)), thread);
      finished++;
    }
  }
  if (finished && unfinished_.fetch_sub(finished) == finished && caller_asleep_) {
    { std::lock_guard lock(mutex_); }
    finish_.notify_one();
  }
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    auto changed = [&] { return epoch_ != seen; };
    if (!spin(changed, kWorkerSpin, true)) {
      std::unique_lock lock(mutex_);
      sleepers_++;
      wake_.wait(lock, changed);
      sleepers_--;
    }
    seen = epoch_;
    if (stopping_) return;
    work(thread);
  }
}

int thread_count(const Pool& pool) { return pool.threads; }
void run_tasks(Pool& pool, int tasks, Pool::Task task, const void* context) { pool.run(tasks, task, context); }
char* shared_scratch(Pool& pool, size_t bytes) { return pool.shared.at_least(bytes); }
char* thread_scratch(Pool& pool, size_t bytes_each) { return pool.per_thread.at_least(bytes_each * pool.threads); }

}  // namespace glisk
