// Containers in the forms that other programs write, and ours never does.
#pragma once

#include <string>
#include <vector>

namespace reshard {

struct Member {
  std::string name;
  std::string bytes;
};

enum class ZipStyle : uint8_t {
  /// As torch.save streams it: sums and sizes follow the data.
  kStreamed,
  kStreamedWithoutSums,
  kDeflated,
};

std::string zip_of(const std::vector<Member>& members, ZipStyle style);

}  // namespace reshard
