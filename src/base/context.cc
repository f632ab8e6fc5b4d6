#include "base/context.h"

#include "base/text.h"

namespace reshard {
namespace {

RemoteBudget budget_for(int64_t memory_bytes) {
  constexpr int64_t kMebibyte = int64_t{1} << 20;
  constexpr int64_t kLeast = 192 * kMebibyte;
  // This is left for the interpreter, the clients' own buffers, the workers and the metadata.
  constexpr int64_t kReserved = 144 * kMebibyte;
  if (memory_bytes < kLeast) throw usage_error("{} must be at least 192MiB", option::kMemory);
  const int64_t upload_bytes = memory_bytes / 32 * 3;
  return {.stretch_bytes = (memory_bytes - kReserved - upload_bytes) / 2,
          .upload_bytes = upload_bytes,
          .requests_in_flight =
              static_cast<int>(std::min<int64_t>(memory_bytes / (20 * kMebibyte), 128))};
}

}  // namespace

std::string scheme_of(std::string_view path) {
  const size_t colon = path.find(":/");
  const std::string scheme = lowercase(path.substr(0, colon));
  const bool is_url =
      colon != std::string::npos &&
      scheme.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-._:") == std::string::npos;
  return is_url ? scheme : "";
}

Context::Context(JobSettings settings, Frontend frontend, std::shared_ptr<Store> local_files)
    : settings_(std::move(settings)),
      frontend_(std::move(frontend)),
      remote_budget_(budget_for(settings_.memory_bytes.value_or(int64_t{512} << 20))),
      id_(random_name()) {
  mounts_[""] = {"", std::move(local_files), this};
  for (const auto& [scheme, store] : settings_.stores)
    mounts_[lowercase(scheme)] = {scheme.empty() ? "" : scheme + ":/", store, this};
}

Location Context::locate(const Path& path) {
  const std::string& text = path.native();
  const std::string scheme = scheme_of(text);
  if (!scheme.empty() && frontend_.open_store && !settings_.stores.contains(scheme)) {
    const std::shared_ptr known = mounts_.contains(scheme) ? mounts_.at(scheme).store : nullptr;
    if (std::shared_ptr<Store> store = frontend_.open_store(text, known, remote_budget_))
      mounts_.try_emplace(scheme, Location::Mount{scheme + ":/", std::move(store), this});
  }
  const auto mount = mounts_.find(scheme);
  if (mount == mounts_.end()) {
    // The rest of a URL may hold a password or a signature.
    throw unsupported("{}://...: it is a URL, and this call has no store for its scheme", scheme)
        .with_hint(
            "give the path at which the store is mounted; for a local folder of that name, put ./ "
            "before it");
  }
  if (mount->second.store->abilities().is_remote) has_remote_store_ = true;
  const std::shared_ptr<const Location::Mount> owner(shared_from_this(), &mount->second);
  return {owner,
          scheme.empty() ? path : "/" / Path(text.substr(scheme.size() + 1)).relative_path()};
}

Location Context::remount(const Location& path, std::shared_ptr<Store> store) {
  if (store->abilities().is_remote) has_remote_store_ = true;
  const auto owner = std::make_shared<std::pair<std::shared_ptr<Context>, Location::Mount>>(
      shared_from_this(), Location::Mount{std::string(path.prefix()), std::move(store), this});
  return {{owner, &owner->second}, path.path()};
}

void Context::refresh_stores() {
  for (const auto& [scheme, mount] : mounts_) mount.store->refresh();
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
