// Two operations on vectors that the standard library gains only in C++23.
#pragma once

#include <functional>
#include <ranges>
#include <vector>

namespace reshard {

/// Gives a vector of what `make` gives for each item. `make` may be a pointer to a member.
template <typename Items, typename Make>
auto mapped(Items&& items, const Make& make) {
  std::vector<std::decay_t<decltype(std::invoke(make, *std::ranges::begin(items)))>> results;
  results.reserve(std::ranges::size(items));
  for (auto&& item : items) results.push_back(std::invoke(make, item));
  return results;
}

/// Moves the items of `more` to the end of `items`.
template <typename Item>
void append(std::vector<Item>& items, std::type_identity_t<std::vector<Item>> more) {
  for (Item& item : more) items.push_back(std::move(item));
}

}  // namespace reshard
