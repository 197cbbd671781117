#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace hopgt {
namespace {

using Clock = std::chrono::steady_clock;
// Handlers need the GIL, for which a busy interpreter makes us wait up to 5 ms.
constexpr auto kSignalPeriod = std::chrono::milliseconds(100);

#ifdef __SANITIZE_THREAD__
constexpr bool kDealTasksInTurn = true;  // So that tasks of any length meet on different threads.
#else
constexpr bool kDealTasksInTurn = false;
#endif

// The counters order nothing, or ThreadSanitizer would miss races between tasks that follow in
// time.
constexpr auto kRelaxed = std::memory_order_relaxed;

struct Abandoned {};

thread_local const std::atomic<bool>* loop_failed = nullptr;
thread_local bool is_worker = false;
thread_local Clock::time_point last_signal_check;

void run_on_threads(int threads, const std::function<void(int)>& work) {
  if (threads <= 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> workers;
  for (int thread = 1; thread < threads; ++thread) workers.emplace_back(work, thread);
  work(0);
  for (auto& worker : workers) worker.join();
#endif
}

// Only the calling thread can run signal handlers, so it must not rest while others have work.
void watch_signals_while(const std::atomic<int64_t>& unfinished) {
  const auto start = Clock::now();
  while (unfinished.load(kRelaxed) > 0) {
    check_interrupt();
    const auto waited = Clock::now() - start;
    if (waited < std::chrono::milliseconds(10)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 100, kSignalPeriod));
    }
  }
}

}  // namespace

void check_interrupt() {
  if (loop_failed && loop_failed->load(kRelaxed)) throw Abandoned{};
  if (is_worker) return;
  const auto now = Clock::now();
  if (now - last_signal_check < kSignalPeriod) return;
  last_signal_check = now;
  raise_pending_signals();
}

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body) {
  if (tasks == 1) return check_interrupt(), body(0, 0);  // The set-up shows in a tiny call.
  std::atomic<int64_t> next_task = 0, unfinished = tasks;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const int team = static_cast<int>(std::min<int64_t>(std::max(threads, 1), tasks));
  run_on_threads(team, [&](int thread) {
    const auto* outer_failed = std::exchange(loop_failed, &failed);
    const bool was_worker = std::exchange(is_worker, is_worker || thread > 0);
    try {
      for (int64_t turn = thread;; turn += team) {
        const int64_t task = kDealTasksInTurn ? turn : next_task.fetch_add(1, kRelaxed);
        if (task >= tasks) break;
        check_interrupt();
        body(task, thread);
        unfinished.fetch_sub(1, kRelaxed);
      }
      if (thread == 0) watch_signals_while(unfinished);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    loop_failed = outer_failed;
    is_worker = was_worker;
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hopgt
