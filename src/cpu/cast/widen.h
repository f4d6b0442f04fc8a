// Codes to their values in bf16, which holds every one of them exactly.
#pragma once

#include "ottava/dtype.h"
#include "ottava/format.h"

namespace ottava::cpu {

void widen_codes(Format format, const uint8_t* codes, int64_t count, BF16* values);

}  // namespace ottava::cpu
