// Two operations on vectors that the standard library gains only in C++23.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

namespace reshard {

/// Gives a vector of what `make` gives for each item. `make` may be a pointer to a member.
template <typename Items, typename Make>
auto mapped(Items&& items, const Make& make) {
  std::vector<std::decay_t<decltype(std::invoke(make, *std::begin(items)))>> results;
  results.reserve(std::size(items));
  for (auto&& item : items) results.push_back(std::invoke(make, item));
  return results;
}

/// Moves the items of `more` to the end of `items`.
template <typename Item>
void append(std::vector<Item>& items, std::type_identity_t<std::vector<Item>> more) {
  std::ranges::move(more, std::back_inserter(items));
}

}  // namespace reshard
