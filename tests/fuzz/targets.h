// The fuzzer's targets, and what they share. A target takes any bytes. It may throw an Error or
// Malformed, and aborts if it finds that a parser has broken a promise.
#pragma once

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// A DCP's .metadata, read by the fast path and by the plain unpickler.
void fuzz_metadata(std::string_view bytes);
/// An item of a DCP, read by its form and by parsing it.
void fuzz_item(std::string_view bytes);
/// A torch.save file, a safetensors file or a bare pickle.
void fuzz_tensor_file(std::string_view bytes);
/// The YAML that describes a Megatron run.
void fuzz_yaml(std::string_view bytes);
/// The JSON of an adapter's config, a quantization config, a model's config or a rules file.
void fuzz_config(std::string_view bytes);
/// Patterns for names, and other short texts. Each is a line of the input.
void fuzz_text(std::string_view bytes);

inline constexpr int64_t kMostBytesRead = 1 << 16;

/// Aborts unless the promise is kept, so that libFuzzer saves the input.
void require(bool is_kept, const char* promise);
/// Runs `parse`, and returns whether it accepted its input.
bool is_accepted(const std::function<void()>& parse);
/// A file with these bytes. Each call replaces the contents of the same file.
Location as_file(std::string_view bytes);
/// Reads the first kMostBytesRead bytes of a tensor.
std::string read_start_of(const Tensor& tensor, bool checks_crc = true);

}  // namespace reshard
