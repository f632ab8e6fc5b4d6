#include "jobs/convert/hints.h"

#include <algorithm>
#include <map>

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
    return error.cause() != Cause::kUnreadableTensor;
  }
}

}  // namespace

Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            Message otherwise) {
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
  std::vector<std::string> patterns;
  for (const auto& [glob, names] : unreadable_by_glob) {
    // One glob stands for the same tensor of every layer, unless it would take more with it.
    const bool is_exact =
        names.size() > 1 && std::ranges::none_of(readable, std::bind_front(matches_glob, glob));
    for (const std::string& pattern : is_exact ? std::vector{glob} : names)
      patterns.push_back(pattern);
  }
  return error.with_hint(message("leave it out with {}", option::kExclude(patterns)));
}

}  // namespace reshard
