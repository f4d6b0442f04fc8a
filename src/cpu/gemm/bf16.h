// The GEMM of bf16 operands on AVX-512's bf16 instructions, which every FP8 value is exact in.
// Host libraries round such a GEMM to bf16, and take four times as long for one in fp32.
#pragma once

#include "ottava/backend/jobs.h"
#include "ottava/context.h"

namespace ottava::cpu {

/// Computes the GEMM and returns true, or leaves it to the host library: if the processor lacks
/// these instructions or has faster ones, or an fp32 result would suffer from their flushing.
/// `a` and `b` are bf16; `out` and `bias` are both fp32 or both bf16. If `codes` has an input,
/// that is decoded piece by piece in place of `b`, unless `a` is so tall that decoding once pays.
bool try_bf16_gemm(const Context& context, const HostGemm& gemm, const DecodeJob& codes);

}  // namespace ottava::cpu
