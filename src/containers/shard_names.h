// "model.safetensors" is saved as "model-00001-of-00003.safetensors" and so on, with the index
// "model.safetensors.index.json".
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace reshard {

/// The parts of a shard's file name. `whole` is the name that a single file would have.
struct ShardName {
  std::string whole;
  int64_t number = 1;
  int64_t count = 1;

  static std::optional<ShardName> parse(std::string_view name);
  std::string text() const;
};

inline constexpr std::string_view kIndexSuffix = ".index.json";

/// The single-file name that a shard or an index belongs to. Any other name is returned as it is.
std::string whole_name_of(std::string_view name);

}  // namespace reshard
