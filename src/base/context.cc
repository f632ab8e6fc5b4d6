#include "base/context.h"

#include "base/text.h"

namespace reshard {
namespace {

/// The scheme of a URL, or "" for a path. One slash is enough, as Python's pathlib drops the other.
std::string scheme_of(std::string_view path) {
  const size_t colon = path.find(":/");
  const std::string scheme = lowercase(path.substr(0, colon));
  const bool is_url =
      colon != std::string::npos &&
      scheme.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-._:") == std::string::npos;
  return is_url ? scheme : "";
}

}  // namespace

Context::Context(JobSettings settings, Frontend frontend, std::shared_ptr<Store> local_files)
    : settings_(std::move(settings)), frontend_(std::move(frontend)) {
  mounts_[""] = {"", std::move(local_files), this};
  for (const auto& [scheme, store] : settings_.stores)
    mounts_[lowercase(scheme)] = {scheme.empty() ? "" : scheme + ":/", store, this};
}

Location Context::locate(const Path& path) {
  const std::string& text = path.native();
  const std::string scheme = scheme_of(text);
  const auto mount = mounts_.find(scheme);
  if (mount == mounts_.end()) {
    // The rest of a URL may hold a password or a signature.
    throw unsupported("{}://...: it is a URL, and only local or mounted paths are read and written",
                      scheme)
        .with_hint(
            "give the path at which the store is mounted; for a local folder of that name, put ./ "
            "before it");
  }
  const std::shared_ptr<const Location::Mount> owner(shared_from_this(), &mount->second);
  return {owner,
          scheme.empty() ? path : "/" / Path(text.substr(scheme.size() + 1)).relative_path()};
}

void Context::throw_if_cancelled() const {
  if (settings_.stop.stop_requested())
    throw Error(ErrorKind::kCancelled, "cancelled; there is no new output");
  if (frontend_.check_signals && std::this_thread::get_id() == thread_) frontend_.check_signals();
}

void Context::report_progress(int64_t done_bytes, int64_t total_bytes) const {
  throw_if_cancelled();
  if (settings_.on_progress) settings_.on_progress(done_bytes, total_bytes);
}

void Context::remember(const std::string& key, const std::shared_ptr<const void>& parsed) {
  const std::scoped_lock lock(mutex_);
  parsed_[key] = parsed;
}

std::shared_ptr<const void> Context::recall(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  return parsed_[key].lock();
}

}  // namespace reshard
