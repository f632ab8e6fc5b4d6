#include "jobs/output/job.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "engine/write/fingerprint.h"
#include "formats/side_files.h"

namespace reshard {
namespace {

/// The last point at which a lost rank stops the job.
constexpr std::string_view kCommit = "the commit";

std::vector<std::string> paths_in(const fs::path& folder, std::span<const std::string> names) {
  std::vector<std::string> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

std::vector<fs::path> displaced_paths(const Destination& destination) {
  std::vector<fs::path> paths;
  paths.reserve(destination.displaced.size());
  for (const std::string& name : destination.displaced)
    paths.push_back((destination.folder / name).lexically_normal());
  return paths;
}

std::optional<Error> lack_of_room(const fs::path& folder, int64_t size_bytes) {
  const std::optional<int64_t> free_bytes = free_bytes_at(folder);
  if (!free_bytes || *free_bytes >= size_bytes) return std::nullopt;
  return Error(ErrorKind::kSystem,
               formatted("{}: not enough free space: the output needs {}, and {} are free",
                         folder.string(), human_bytes(size_bytes), human_bytes(*free_bytes)));
}

/// Waits for all ranks, and adds up their reports.
ExecutionReport pooled(const ExecutionReport& own, const ProcessGroup& processes) {
  Packet message;
  message.put_number(own.checked_bytes).put_number(own.unchecked_bytes).put_number(own.kept_files);
  message.put_texts(own.notes);

  ExecutionReport total;
  std::unordered_set<std::string> noted;
  for (Packet& one : processes.exchange("the report", message)) {
    total.checked_bytes += one.take_number();
    total.unchecked_bytes += one.take_number();
    total.kept_files += one.take_number();
    for (std::string& note : one.take_texts()) {
      if (noted.insert(note).second) total.notes.push_back(std::move(note));
    }
  }
  return total;
}

}  // namespace

void Job::introduce(const Checkpoint& source) {
  const Origin& origin = source.origin;
  report_.source_format = origin.format;
  report_.source = origin.path;
  step_ = source.step;
  protect(source);
  std::vector<fs::path> watched = origin.files;
  // Not logs and the like, which a live run keeps writing.
  std::ranges::copy_if(source.side_files, std::back_inserter(watched), [](const fs::path& file) {
    return kind_of_side_file(file) != SideFile::kUnknown;
  });
  watch_.add(watched);
  note(formatted("reading {} ({}{})", origin.path.string(), origin.detail,
                 origin.ranks > 1 ? ", " + counted(origin.ranks, "rank") : ""));
  for (const Note& one : source.notes) note(one);
  for (const std::string& text : source.warnings) warn(text);
}

void Job::protect(const Checkpoint& input) {
  for (const auto* files : {&input.origin.files, &input.origin.unread_files, &input.side_files}) {
    inputs_.insert(inputs_.end(), files->begin(), files->end());
  }
}

void Job::protect(const fs::path& file) {
  if (!file.empty()) inputs_.push_back(file);
}

void Job::note(const Note& note) {
  if (!said_.insert(note.full()).second) return;
  if (settings_.on_note && !note.is_routine()) settings_.on_note(note.brief());
  report_.notes.push_back(note.full());
}

void Job::warn(std::string text) {
  if (said_.insert(text).second) report_.warnings.push_back(std::move(text));
}

void Job::report_on(Checkpoint& checkpoint, const std::function<void()>& step) {
  step();
  for (const Note& one : checkpoint.notes) note(one);
  for (const std::string& text : checkpoint.warnings) warn(text);
}

void Job::recover(const fs::path& folder) const {
  if (!settings_.dry_run && processes_.is_leader()) Staging::undo_abandoned_commits(folder);
}

void Job::check_destination(const Destination& destination) const {
  const fs::path& folder = destination.folder;
  fs::path nearest = folder;
  while (!nearest.empty() && !is_present(nearest)) nearest = nearest.parent_path();
  if (!nearest.empty() && !is_folder(nearest)) {
    throw already_exists("{}: it is not a folder, so the output cannot go into it",
                         nearest.string());
  }
  const Ancestors inputs(destination.displaced.empty() ? std::span<const fs::path>() : inputs_);
  for (const std::string& name : destination.displaced) {
    const fs::path path = folder / name;
    if (inputs.includes(path)) {
      throw already_exists("{}: it is part of the checkpoint, which is never changed",
                           path.string())
          .with_hint("write somewhere else");
    }
    if (is_folder(path) && !is_link(path))
      throw already_exists("{}: a folder is in the way", path.string());
  }
  if (!settings_.force && !(destination.displaced.empty() && destination.hidden.empty())) {
    std::vector<std::string> existing = paths_in(folder, destination.displaced);
    std::ranges::move(paths_in(folder, destination.hidden), std::back_inserter(existing));
    throw already_exists("the output would replace, hide or be hidden by what already exists:")
        .with_details(std::move(existing))
        .with_hint("write somewhere else, or pass --force");
  }
  if (!settings_.force && !destination.kept.empty()) {
    throw already_exists("{}: the folder is not empty: it has:", folder.string())
        .with_details(destination.kept)
        .with_hint("write somewhere else, or pass --force");
  }
}

void Job::announce(const Plan& plan, const fs::path& folder) {
  for (const Output& output : plan.outputs)
    report_.files.push_back({(folder / output.name).lexically_normal(), output.size_bytes});
  report_.folder = folder;
  report_.size_bytes = plan.size_bytes();
  report_.is_dry_run = settings_.dry_run;
}

void Job::announce_removals(const Destination& destination) {
  report_.removed = displaced_paths(destination);
  if (!destination.displaced.empty()) note({"replacing", destination.displaced});
  if (!destination.hidden.empty()) {
    warn(formatted("the output hides {} from transformers", join(destination.hidden, ", ")));
  }
}

/// Whether the folder already has every byte of the plan, and nothing that would have to go.
bool Job::finds_finished(const Plan& plan, const Destination& destination) {
  const auto place = [&](const Output& output) { return destination.folder / output.name; };
  const auto has_its_size = [&](const Output& output) {
    return is_file(place(output)) && stamp_of(place(output)).size_bytes == output.size_bytes;
  };
  if (destination.displaced.size() > plan.outputs.size() ||
      !std::ranges::all_of(plan.outputs, has_its_size))
    return false;
  ExecutionOptions options = execution_options(destination);
  options.only_compares = true;
  options.read_back = false;
  ExecutionReport compared =
      pooled(execute({processes_.share_of(plan.outputs, &Output::size_bytes)}, place, options),
             processes_);
  if (compared.kept_files < std::ssize(plan.outputs)) return false;
  take(std::move(compared));
  return true;
}

void Job::run_check(const OutputCheck& check, const fs::path& folder) const {
  if (!report_.is_verified || !processes_.is_leader()) return;
  reading(folder.string(), [&] { check(folder, {settings_.threads, settings_.on_progress}); });
  close_idle_files();
}

void Job::require_same_plan(const Plan& plan) const {
  if (processes_.is_alone()) return;
  processes_.require_same(
      "the plan",
      formatted("{} {} {} {} {} {}", fingerprint_of(plan), step_.value_or(-1), settings_.dry_run,
                settings_.verify, settings_.sync, settings_.checksums));
}

ExecutionOptions Job::execution_options(const Destination& destination) const {
  const bool reads_back = settings_.verify || destination.is_only_copy;
  return {.threads = settings_.threads,
          .checksums = settings_.checksums,
          .first_replica = settings_.first_replica,
          // The old files are gone once the new ones are in place, so those must survive a crash.
          .sync = settings_.sync || reads_back || !destination.displaced.empty(),
          .read_back = reads_back,
          .on_progress = settings_.on_progress,
          .processes = processes_};
}

void Job::prepare(Staging& staging, const Plan& plan, const fs::path& folder) {
  if (settings_.resume) staging.keep_on_failure();
  const int64_t kept_bytes = staging.clear_abandoned(settings_.resume ? std::span(plan.outputs)
                                                                      : std::span<const Output>());
  if (kept_bytes > 0) note(formatted("resuming with {} of staged files", human_bytes(kept_bytes)));
  if (const std::optional<Error> lack = lack_of_room(folder, plan.size_bytes() - kept_bytes))
    throw Error(*lack);
  // Other ranks may still be writing when this one fails.
  if (!processes_.is_alone()) staging.keep_on_failure();
}

void Job::follow(const Plan& share, const fs::path& folder, const ExecutionOptions& options) {
  ExecutionReport own;
  {
    // Left before the leader goes on: NFS cannot remove a folder while a file in it is open.
    const JoinedStaging staging(folder, processes_.exchange("staging")[0].take_text());
    own = execute(share, std::bind_front(&JoinedStaging::path_for, &staging), options);
  }
  watch_.require_unchanged();
  take(pooled(own, processes_));
  processes_.exchange(kCommit);
}

void Job::write(const Plan& plan, const DestinationFinder& find_destination,
                const OutputCheck& check) {
  require_same_plan(plan);
  const Destination destination = find_destination();
  announce(plan, destination.folder);
  report_.is_verified = settings_.verify && check && !settings_.dry_run;
  if (settings_.resume && finds_finished(plan, destination)) {
    run_check(check, destination.folder);
    watch_.require_unchanged();
    if (!settings_.dry_run && processes_.is_leader()) Staging::remove_abandoned(destination.folder);
    return;
  }
  check_destination(destination);
  announce_removals(destination);
  const ExecutionOptions options = execution_options(destination);
  const Plan share{processes_.share_of(plan.outputs, &Output::size_bytes)};
  if (settings_.dry_run) {
    if (const std::optional<Error> lack = lack_of_room(destination.folder, plan.size_bytes()))
      warn(lack->message());
    dry_execute(share, options);
    return;
  }
  if (options.on_progress) options.on_progress(0, share.size_bytes());
  if (!processes_.is_leader()) {
    follow(share, destination.folder, options);
    return;
  }

  Staging staging(destination.folder);
  prepare(staging, plan, destination.folder);
  processes_.exchange("staging", Packet().put_text(staging.name()));
  take(pooled(execute(share, std::bind_front(&Staging::path_for, &staging), options), processes_));
  run_check(check, staging.seal(plan.outputs));
  watch_.require_unchanged();
  processes_.exchange(kCommit);
  staging.commit(
      [&] {
        Destination now = find_destination();
        check_destination(now);
        report_.removed = displaced_paths(now);
        return std::move(now.displaced);
      },
      options.sync);
}

void Job::take(ExecutionReport execution) {
  report_.checked_bytes = execution.checked_bytes;
  report_.unchecked_bytes = execution.unchecked_bytes;
  report_.kept_files = execution.kept_files;
  for (std::string& text : execution.notes) warn(std::move(text));
}

JobReport Job::finish(int64_t tensors) && {
  report_.tensors = tensors;
  report_.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  return std::move(report_);
}

std::vector<std::string> file_names(std::span<const fs::path> paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const fs::path& path : paths) names.push_back(path.filename());
  return names;
}

}  // namespace reshard
