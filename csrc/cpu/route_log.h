// A kernel may have several routes to one result. It names those that it takes, so that a test can
// assert them. docs/architecture.md lists the routes.
#pragma once

#include <set>
#include <string>

namespace hopgt {

// Does nothing unless the log is on. Any thread may call it.
void log_route(const char* name);

// Turns the log on or off, and gives what it held.
std::set<std::string> reset_route_log(bool on);

}  // namespace hopgt
