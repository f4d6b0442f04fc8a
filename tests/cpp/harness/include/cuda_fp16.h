// Stands in for CUDA's header.
#pragma once

#include <cstdint>

struct __half2_raw {
  uint16_t x, y;
};
