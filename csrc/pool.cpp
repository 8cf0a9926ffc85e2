#include "pool.h"

#include <algorithm>
#include <chrono>

namespace glisk {
namespace {

// A worker spins for longer than Python takes between two decode steps, and the caller for longer
// than the server or its client displaces a worker for one token. Compared with 200 and 100
// microseconds, one stream gains 7% on free cores and loses as much on crowded ones.
constexpr auto kWorkerSpin = std::chrono::microseconds(1200);
constexpr auto kCallerSpin = std::chrono::microseconds(600);

// An idle thread prefetches this much, because memory is otherwise unused during a decode step's
// norms, attention and uneven last tasks. It covers those, and fits a 512 KiB L2.
constexpr size_t kAheadBytes = 256 << 10;
constexpr size_t kFetchBytes = 2048;  // Between two polls for work: about 0.1 microseconds.

// Returns whether `ready` became true within `time`. Idle workers yield as they spin, or with more
// threads than cores a decode step takes three times as long. The caller must not: beside other
// busy programs it would lose a whole time slice at every kernel, which doubles a step.
template <class Ready, class Idle>
bool spin(const Ready& ready, const Idle& idle, std::chrono::microseconds time, bool yielding) {
  auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int i = 0; i < 96; i++) {
      if (ready()) {
        return true;
      }
      idle();
    }
    if (yielding) {
      std::this_thread::yield();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

char* Pool::Scratch::reserve(size_t wanted) {
  if (wanted > bytes || !memory) {
    memory.reset();
    bytes = 0;
    memory.reset(new char[wanted + kCacheLine]);
    bytes = wanted;
  }
  return memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) & (kCacheLine - 1));
}

Pool::Pool(int count) : threads(count), shares_(count) {
  for (int thread = 1; thread < threads; thread++) {
    workers_.emplace_back([this, thread] { worker_loop(thread); });
  }
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    epoch_++;
  }
  wake_.notify_all();
  for (auto& worker : workers_) {
    worker.join();
  }
}

void Pool::run(int tasks, Task task, const void* context) {
  if (trace) {
    trace->push_back(tasks);
  }
  if (tasks <= 1 || threads == 1) {
    for (int index = 0; index < tasks; index++) {
      task(context, index, 0);
    }
    return;
  }
  task_ = task;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads; thread++) {
    uint64_t begin = first_task(thread, tasks);
    uint64_t end = first_task(thread + 1, tasks);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  epoch_++;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  work(0);
  wait_for_tasks();
}

void Pool::hint_prefetch(const char* data, size_t task_bytes, int tasks) {
  auto start = [&](int thread) {
    return reinterpret_cast<uintptr_t>(data) + first_task(thread, tasks) * task_bytes;
  };
  for (int thread = 0; thread < threads; thread++) {
    shares_[thread].ahead.store(start(thread), std::memory_order_relaxed);
    shares_[thread].ahead_end.store(std::min(start(thread + 1), start(thread) + kAheadBytes),
                                    std::memory_order_relaxed);
  }
}

const char* Pool::prefetch_hint_after(int task, int tasks, int thread) const {
  if (task + 1 != first_task(thread + 1, tasks)) {
    return nullptr;
  }
  return reinterpret_cast<const char*>(shares_[thread].ahead.load(std::memory_order_relaxed));
}

// Prefetches a little of the thread's hinted share, or else pauses.
void Pool::idle(int thread) {
  Share& share = shares_[thread];
  uintptr_t from = share.ahead.load(std::memory_order_relaxed);
  if (from < share.ahead_end.load(std::memory_order_relaxed)) {
    for (size_t line = 0; line < kFetchBytes; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(from + line), 0, 2);
    }
    share.ahead.compare_exchange_strong(from, from + kFetchBytes, std::memory_order_relaxed);
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

void Pool::wait_for_tasks() {
  auto finished = [this] { return unfinished_ == 0; };
  if (spin(finished, [this] { idle(0); }, kCallerSpin, false)) {
    return;
  }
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
      if (!open(claim)) {
        break;
      }
      task_(context_, int(uint32_t(claim)), thread);
      finished++;
    }
  }
  if (finished == 0) {
    return;
  }
  const bool was_last = unfinished_.fetch_sub(finished) == finished;
  if (was_last && caller_asleep_) {
    {
      std::lock_guard lock(mutex_);
    }
    finish_.notify_one();
  }
}

void Pool::worker_loop(int thread) {
  uint64_t seen = 0;
  while (true) {
    auto changed = [&] { return epoch_ != seen; };
    if (!spin(changed, [&] { idle(thread); }, kWorkerSpin, true)) {
      std::unique_lock lock(mutex_);
      sleepers_++;
      wake_.wait(lock, changed);
      sleepers_--;
    }
    seen = epoch_;
    if (stopping_) {
      return;
    }
    work(thread);
  }
}

int thread_count(const Pool& pool) { return pool.threads; }
void run_tasks(Pool& pool, int tasks, Pool::Task task, const void* context) {
  pool.run(tasks, task, context);
}
void hint_prefetch(Pool& pool, const char* data, size_t task_bytes, int tasks) {
  pool.hint_prefetch(data, task_bytes, tasks);
}
const char* prefetch_hint_after(const Pool& pool, int task, int tasks, int thread) {
  return pool.prefetch_hint_after(task, tasks, thread);
}
char* shared_scratch(Pool& pool, size_t bytes) { return pool.shared.reserve(bytes); }
char* thread_scratch(Pool& pool, size_t bytes_each) {
  return pool.per_thread.reserve(bytes_each * pool.threads);
}

}  // namespace glisk
