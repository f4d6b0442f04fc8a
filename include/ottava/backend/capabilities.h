// What a device can do. The core plans from this, and never asks which device it has.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava {

/// The formats that NVIDIA's GPUs convert and multiply in hardware. A kernel that handles only
/// these takes this type, so that no other format can reach it.
enum class NativeFormat : uint8_t { kE4M3, kE5M2 };

constexpr std::optional<NativeFormat> native_format(Format format) {
  if (format == Format::kE4M3) return NativeFormat::kE4M3;
  if (format == Format::kE5M2) return NativeFormat::kE5M2;
  return std::nullopt;
}

/// One way in which FP8 tensor cores apply scales in a * b^T: the block of each operand. Every
/// mode takes any two native formats, except E5M2 on both sides.
struct GemmMode {
  Block a;
  Block b;
  bool grouped = false;  ///< whether one launch can also run all groups of a grouped GEMM
};

inline constexpr Block kTensorBlock{Block::kWhole, Block::kWhole};
inline constexpr Block kRowBlock{1, Block::kWhole};

/// The modes of Ada, which every later GPU has too.
inline constexpr std::array kTensorwiseGemmModes = {GemmMode{kTensorBlock, kTensorBlock}};

inline constexpr std::array kHopperGemmModes = {
    GemmMode{kTensorBlock, kTensorBlock}, GemmMode{.a = kRowBlock, .b = kRowBlock, .grouped = true},
    GemmMode{{1, 128}, {1, 128}},         GemmMode{{1, 128}, {128, 128}},
    GemmMode{{128, 128}, {1, 128}},
};

/// A table of modes. It must outlive every call, as a constant does.
using GemmModes = std::span<const GemmMode>;

struct Capabilities {
  GemmModes gemm_modes;          ///< empty without FP8 tensor cores
  bool bf16_gemm = false;        ///< whether bf16 operands multiply at full speed
  bool fp32_output = false;      ///< whether a GEMM of 16-bit operands can write fp32
  bool decodes_in_gemm = false;  ///< see DenseGemmJob::b_codes
  bool casts_in_gate = false;    ///< see fused::GateCastJob
};

struct CapabilitiesJob {
  static constexpr const char* kName = "capabilities";
  Capabilities* result;  ///< on the host
};

Capabilities capabilities(const Context& context);

/// Whether one of `modes` multiplies operands of these formats and blocks.
bool has_native_gemm(GemmModes modes, Format a_format, Block a_block, Format b_format,
                     Block b_block);

/// The instruction set that the CPU back end has chosen: "portable", "avx2" or "avx512".
const char* cpu_instruction_set();

}  // namespace ottava
