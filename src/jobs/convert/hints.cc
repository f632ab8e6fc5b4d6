#include "jobs/convert/hints.h"

#include <algorithm>
#include <map>

#include "base/phrases.h"
#include "base/text.h"
#include "core/partition.h"

namespace reshard {
namespace {

bool is_readable(const Tensor& tensor) {
  if (tensor.problem() != nullptr) return false;
  try {
    tensor.visit_all([](const Run&) {});
    return true;
  } catch (const Error& error) {
    return !suggests_exclusion(error);
  }
}

}  // namespace

bool suggests_exclusion(const Error& error) { return error.hint() == phrases::kExcludeHint; }

Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            std::string otherwise) {
  std::vector<std::string> readable;
  std::map<std::string, std::vector<std::string>> unreadable_by_glob;
  for (const auto& [name, tensor] : tensors) {
    if (is_readable(tensor)) {
      readable.push_back(name);
    } else {
      std::string glob = without_numbers(as_glob(name));
      std::ranges::replace(glob, '#', '*');
      unreadable_by_glob[glob].push_back(as_glob(name));
    }
  }
  if (unreadable_by_glob.empty()) return error.with_hint(std::move(otherwise));
  std::string hint = "leave it out with";
  for (const auto& [glob, names] : unreadable_by_glob) {
    // One glob stands for the same tensor of every layer, unless it would take more with it.
    const bool is_exact =
        names.size() > 1 && std::ranges::none_of(readable, std::bind_front(matches_glob, glob));
    for (const std::string& pattern : is_exact ? std::vector{glob} : names)
      hint += " --exclude " + shell_quoted(pattern);
  }
  return error.with_hint(std::move(hint));
}

}  // namespace reshard
