#include "models/blocks/name_map.h"

#include "base/text.h"

namespace reshard {
namespace {

std::optional<std::string> rewritten(std::string_view name, std::string_view from, std::string to) {
  const auto numbers = match_numbered(from, name);
  if (!numbers) return std::nullopt;
  for (const int64_t number : *numbers) to = replaced(to, "#", std::to_string(number));
  return to;
}

}  // namespace

NameMap::NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs) {
  for (const auto& [left, right] : pairs) add(left, right);
}

void NameMap::add(std::string_view left, std::string_view right) {
  for (const std::string_view leaf : {"weight", "bias"})
    pairs_.emplace_back(replaced(left, "@", leaf), replaced(right, "@", leaf));
}

std::optional<std::string> NameMap::forward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, left, right)) return result;
  }
  return std::nullopt;
}

std::optional<std::string> NameMap::backward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, right, left)) return result;
  }
  return std::nullopt;
}

}  // namespace reshard
