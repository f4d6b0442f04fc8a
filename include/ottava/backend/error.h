// Refusing bad arguments.
#pragma once

#include <sstream>
#include <stdexcept>

namespace ottava {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

/// Throws std::invalid_argument, with `parts` as its message, unless `condition` holds.
template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace ottava
