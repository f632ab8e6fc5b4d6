#include <unistd.h>

#include <climits>

#include "base/text.h"
#include "cli/command.h"

namespace reshard::cli {

void hand_over_for_urls(const Request& request, const char* const* argv) {
  // pip installs this script beside the command, with the right interpreter in its first line.
  constexpr const char* kScript = "reshard-python";
  for (const std::string& path : request.all_paths()) {
    const std::string scheme = scheme_of(path);
    if (!is_one_of(scheme, {"s3", "gs", "az", "hf"})) continue;
    auto* const* words = const_cast<char* const*>(argv);
    std::string own_path(PATH_MAX, '\0');
    own_path.resize(
        std::max<ssize_t>(::readlink("/proc/self/exe", own_path.data(), own_path.size()), 0));
    if (!own_path.empty()) ::execv((Path(own_path).parent_path() / kScript).c_str(), words);
    ::execvp(kScript, words);
    throw unsupported("{}://...: a URL needs reshard's Python package, and {} is not installed",
                      scheme, kScript)
        .with_hint(formatted("in a clone of reshard, run: pip install '.[{}]'",
                             scheme == "hf" ? "hub" : "buckets"));
  }
}

}  // namespace reshard::cli
