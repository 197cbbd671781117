#include "cpu/route_log.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace hopgt {
namespace {

std::atomic<bool> is_on = false;
std::mutex mutex;
std::set<std::string> names;

}  // namespace

void log_route(const char* name) {
  if (!is_on.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex);
  names.insert(name);
}

std::set<std::string> reset_route_log(bool on) {
  const std::lock_guard lock(mutex);
  is_on = on;
  return std::exchange(names, {});
}

}  // namespace hopgt
