#include "containers/shard_names.h"

#include "base/formatted.h"
#include "base/text.h"

namespace reshard {

std::optional<ShardName> ShardName::parse(std::string_view name) {
  constexpr size_t kNumbersLength = std::string_view("-00001-of-00002").size();
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos || dot <= kNumbersLength) return std::nullopt;
  const size_t stem = dot - kNumbersLength;
  const auto numbers = match_numbered("-#-of-#", name.substr(stem, kNumbersLength));
  if (!numbers || name[stem + 6] != '-') return std::nullopt;
  return ShardName{formatted("{}{}", name.substr(0, stem), name.substr(dot)), (*numbers)[0],
                   (*numbers)[1]};
}

std::string ShardName::text() const {
  const size_t dot = whole.rfind('.');
  return formatted("{}-{:05}-of-{:05}{}", whole.substr(0, dot), number, count, whole.substr(dot));
}

std::string whole_name_of(std::string_view name) {
  if (name.ends_with(kIndexSuffix))
    return std::string(name.substr(0, name.size() - kIndexSuffix.size()));
  const std::optional<ShardName> shard = ShardName::parse(name);
  return shard ? shard->whole : std::string(name);
}

}  // namespace reshard
