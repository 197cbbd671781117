// A log of the routes that kernels take, so that tests can assert them. A route is one of several
// algorithms for the same result. docs/architecture.md lists them.
#pragma once

#include <set>
#include <string>

namespace hopgt {

// Does nothing unless the log is on. Any thread may call it.
void log_route(const char* name);

// Turns the log on or off, and gives what it held.
std::set<std::string> reset_route_log(bool on);

}  // namespace hopgt
