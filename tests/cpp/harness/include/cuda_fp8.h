// Stands in for CUDA's header: the FP8 conversion instructions, as the PTX manual defines them.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };
enum __nv_saturation_t { __NV_SATFINITE = 1 };
using __nv_fp8x2_storage_t = uint16_t;

__nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 values, __nv_saturation_t saturation,
                                              __nv_fp8_interpretation_t format);
__half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t codes,
                                       __nv_fp8_interpretation_t format);
