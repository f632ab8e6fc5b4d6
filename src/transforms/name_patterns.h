// The patterns by which a user selects and renames tensors.
#pragma once

#include <unordered_map>

#include "base/error.h"
#include "reshard/options.h"

namespace reshard {

/// The characters that do not stand for themselves in a glob.
inline constexpr std::string_view kGlobSpecials = "*?[\\";

/// Narrows down which of an option's patterns a name can match. A script may give a plain name for
/// each tensor, and those cost one look-up in all.
class PatternIndex {
 public:
  /// A pattern without any of the `specials` is a plain name. The patterns must outlive the index.
  /// Throws if they exceed a limit.
  PatternIndex(OptionName option, std::span<const std::string_view> patterns,
               std::string_view specials);

  /// The positions of the patterns that are this very name or are not plain, in order.
  std::vector<size_t> candidates_for(std::string_view name) const;

 private:
  std::unordered_multimap<std::string_view, size_t> plain_;
  std::vector<size_t> with_specials_;
};

/// Throws unless both names are there and within the limit, and each '*' of the second has a text.
void require_sound(const Renaming& renaming);

/// The name that a renaming gives, if it matches. Each '*' but the last takes as little as it can.
std::optional<std::string> renamed_by(const Renaming& renaming, std::string_view name);

}  // namespace reshard
