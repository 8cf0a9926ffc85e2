#include "pool.h"

#include <algorithm>
#include <chrono>

#ifdef __linux__
#include <sched.h>
#endif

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

constexpr int kEmptyShares = 3;  // A worker stops stealing after so many in a row.

// Keeps the calling thread to these processors, and returns those that it had. An empty list
// changes nothing, and neither does a refusal, which costs only speed.
std::vector<int> confine_to(const std::vector<int>& cpus) {
  std::vector<int> earlier;
#ifdef __linux__
  cpu_set_t set;
  if (cpus.empty() || sched_getaffinity(0, sizeof set, &set) != 0) {
    return earlier;
  }
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (CPU_ISSET(cpu, &set)) {
      earlier.push_back(cpu);
    }
  }
  CPU_ZERO(&set);
  for (int cpu : cpus) {
    CPU_SET(cpu, &set);
  }
  sched_setaffinity(0, sizeof set, &set);
#endif
  return earlier;
}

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

Pool::Decoding::Decoding(Pool& pool) : pool_(pool), caller_cpus_(confine_to(pool.decoders_.cpus)) {
  pool_.active_ = pool_.decoders_.threads;
}

Pool::Decoding::~Decoding() {
  pool_.active_ = pool_.threads;
  confine_to(caller_cpus_);
}

Pool::Pool(int count, Decoders decoders)
    : threads(count), decoders_(std::move(decoders)), active_(count), shares_(count) {
  for (int thread = 1; thread < threads; thread++) {
    workers_.emplace_back([this, thread] { worker_loop(thread); });
  }
}

Pool::~Pool() {
  stopping_ = true;
  open(decoders_gate_);
  open(others_gate_);
  for (auto& worker : workers_) {
    worker.join();
  }
}

void Pool::run(int tasks, Task task, const void* context) {
  using Clock = std::chrono::steady_clock;
  const auto began = trace ? Clock::now() : Clock::time_point();
  if (tasks > 1 && active() > 1) {
    share_out(tasks, task, context);
    work(0);
    wait_for_tasks();
  } else {
    for (int index = 0; index < tasks; index++) {
      task(context, index, 0);
    }
  }
  if (trace) {
    trace->push_back({tasks, std::chrono::duration<double>(Clock::now() - began).count()});
  }
}

void Pool::share_out(int tasks, Task task, const void* context) {
  task_ = task;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < active(); thread++) {
    uint64_t begin = first_task(thread, tasks);
    uint64_t end = first_task(thread + 1, tasks);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  open(decoders_gate_);
  if (active() > decoders_.threads) {
    open(others_gate_);
  }
}

void Pool::open(Gate& gate) {
  gate.epoch++;
  if (gate.sleepers > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    gate.wake.notify_all();
  }
}

void Pool::hint_prefetch(const char* data, size_t task_bytes, int tasks) {
  auto start = [&](int thread) {
    return reinterpret_cast<uintptr_t>(data) + first_task(thread, tasks) * task_bytes;
  };
  for (int thread = 0; thread < active(); thread++) {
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

// Runs what is left of a share, and returns how many tasks that was.
//
// A late worker may claim a task of a later run than the one that woke it. That is safe because it
// reads task_ only after the claim, and no run can end while one of its tasks is not yet counted.
int Pool::drain(Share& share, int thread) {
  auto has_tasks = [](uint64_t range) { return uint32_t(range) < uint32_t(range >> 32); };
  int finished = 0;
  while (has_tasks(share.range.load(std::memory_order_relaxed))) {
    const uint64_t claim = share.range.fetch_add(1, std::memory_order_acquire);
    if (!has_tasks(claim)) {
      break;
    }
    task_(context_, int(uint32_t(claim)), thread);
    finished++;
  }
  return finished;
}

void Pool::work(int thread) {
  const int shares = active();
  const int patience = thread == 0 ? shares : kEmptyShares;
  int finished = 0;
  for (int i = 0, empty = 0; i < shares && empty < patience; i++) {
    const int count = drain(shares_[(thread + i) % shares], thread);
    finished += count;
    empty = count ? 0 : empty + 1;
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
  const bool decodes = thread < decoders_.threads;
  Gate& gate = decodes ? decoders_gate_ : others_gate_;
  if (decodes) {
    confine_to(decoders_.cpus);
  }
  uint64_t seen = 0;
  while (true) {
    auto changed = [&] { return gate.epoch != seen; };
    if (!spin(changed, [&] { idle(thread); }, kWorkerSpin, true)) {
      std::unique_lock lock(mutex_);
      gate.sleepers++;
      gate.wake.wait(lock, changed);
      gate.sleepers--;
    }
    seen = gate.epoch;
    if (stopping_) {
      return;
    }
    work(thread);
  }
}

int thread_count(const Pool& pool) { return pool.threads; }
int active_threads(const Pool& pool) { return pool.active(); }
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
