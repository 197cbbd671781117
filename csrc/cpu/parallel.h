// Threads for the CPU kernels.
#pragma once

#include <cstdint>
#include <functional>

namespace hopgt {

// Runs body(task, thread) for every task below `tasks`, with thread < threads. Tasks are handed out
// as threads fall idle, so a result must not depend on `thread`: use it to pick scratch space only.
// One thread runs serially, which keeps forked workers safe. The first exception is rethrown.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body);

// Throws if the user pressed Ctrl-C or another task failed. It runs between tasks; a task that can
// last longer than a fraction of a second calls it too. A call costs about 30 ns.
void check_interrupt();

// Runs Python's signal handlers and throws what they raise. The bindings define it.
void raise_pending_signals();

}  // namespace hopgt
