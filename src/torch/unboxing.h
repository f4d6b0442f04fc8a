// The headers of torch 2.11 leak a copy of each string that they unbox, and nearly every operator
// takes one. These conversions replace theirs, so they must come before any use of TORCH_BOX.
#pragma once

#include <torch/csrc/stable/library.h>

#include <memory>
#include <optional>
#include <string>

HIDDEN_NAMESPACE_BEGIN(torch, stable, detail)

template <>
inline std::string to<std::string>(StableIValue val) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(to<StringHandle>(val),
                                                                             &torch_delete_string);
  const char* data = nullptr;
  size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &data));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
  return {data, length};
}

template <>
inline std::optional<std::string> to<std::optional<std::string>>(StableIValue val) {
  const auto handle = to<std::optional<StringHandle>>(val);
  if (!handle) return std::nullopt;
  return to<std::string>(detail::from(*handle));
}

HIDDEN_NAMESPACE_END(torch, stable, detail)
