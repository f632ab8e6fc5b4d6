#include "jobs/output/job.h"

#include <algorithm>

#include "base/text.h"
#include "engine/write/executor.h"
#include "storage/unfinished_mark.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

std::string shown_path(const Location& folder, const std::string& name) {
  return (folder / name).lexically_normal().string();
}

std::optional<Error> lack_of_room(const Location& folder, int64_t size_bytes) {
  const std::optional<int64_t> free_bytes = free_bytes_at(folder);
  if (!free_bytes || *free_bytes >= size_bytes) return std::nullopt;
  return system_failure("{}: not enough free space: the output needs {}, and {} are free", folder,
                        human_bytes(size_bytes), human_bytes(*free_bytes));
}

}  // namespace

Job::Job(const Location& folder, ProcessGroup processes)
    : folder_(folder), processes_(std::move(processes)) {
  report_.folder = folder_.string();
  report_.is_dry_run = settings_.dry_run;
  if (!settings_.dry_run && processes_.is_leader() && folder_.store().abilities().renames)
    Staging::undo_abandoned_commits(folder_);
}

void Job::add_source(const Checkpoint& source, const SourceOptions& options) {
  const Origin& origin = source.origin;
  report_.source_format = origin.format.name;
  report_.source = origin.path.string();
  step_ = source.step;
  protect(source);
  protect(context_.locate(options.rules));
  protect(context_.locate(options.shapes));
  for (const std::string& text : options.with_folders) {
    const Location folder = context_.locate(text);
    for (const std::string& name : files_below(folder)) protect(folder / name);
  }
  std::vector<Location> watched = origin.files;
  // Logs and the like are not watched, since a live run keeps writing them.
  std::ranges::copy_if(source.side_files, std::back_inserter(watched), [](const Location& file) {
    return kind_of_side_file(file.filename()) != SideFile::kUnknown;
  });
  watch_.add(watched);
  report(Note{formatted("reading {} ({}{})", origin.path, origin.detail,
                        origin.ranks > 1 ? ", " + counted(origin.ranks, "rank") : "")});
  report(source.notes);
}

void Job::protect(const Checkpoint& input) {
  for (const auto* files : {&input.origin.files, &input.origin.unread_files, &input.side_files})
    inputs_.insert(inputs_.end(), files->begin(), files->end());
}

void Job::protect(const Location& file) {
  if (is_file(file)) inputs_.push_back(file);
}

void Job::report(const Note& note) {
  if (settings_.on_note && note.level == Note::Level::kNormal && !notes_.contains(note))
    settings_.on_note(note.brief(context_.speller()));
  notes_.add(note);
}

void Job::report(const Notes& notes) {
  for (const Note& note : notes) report(note);
}

void Job::execute(const Plan& plan, DestinationFinder find_destination, const OutputCheck& check) {
  require_same_plan(plan);
  find_destination_ = std::move(find_destination);
  Destination destination = find_destination_();
  const bool renames = folder_.store().abilities().renames;
  if (!renames) take_over_upload(plan, destination);
  for (const Output& output : plan.outputs)
    report_.files.push_back({shown_path(folder_, output.name), output.size_bytes});
  report_.size_bytes = plan.size_bytes();
  report_.is_verified = settings_.verify && check && !settings_.dry_run;
  execution_.read_back = settings_.verify || destination.is_only_copy;
  // The old files are gone once the new ones are in place, so those must survive a crash.
  execution_.sync = settings_.sync || execution_.read_back || !destination.displaced.empty();
  execution_.processes = processes_;
  context_.set_reads_direct(execution_.sync);
  if (settings_.resume && other_marks_.empty() && is_already_written(plan, destination)) {
    run_check(check, folder_);
    if (settings_.dry_run || !processes_.is_leader()) return;
    if (execution_.sync && renames) sync_names(folder_, plan.outputs);
    Staging::remove_abandoned(folder_);
    return;
  }
  accept_destination(destination);
  if (!destination.displaced.empty()) report(Note{"replacing", destination.displaced});
  if (!destination.hidden.empty())
    warn(formatted("the output hides {} from transformers", join(destination.hidden, ", ")));
  const Plan share{processes_.share_of(plan.outputs, &Output::size_bytes)};
  if (settings_.dry_run) {
    if (const std::optional<Error> lack = lack_of_room(folder_, plan.size_bytes()))
      warn(lack->message());
    dry_execute(share, context_);
    return;
  }
  context_.report_progress(0, share.size_bytes());
  renames ? write_staged(plan, check) : write_in_place(plan, destination, check);
}

JobReport Job::commit(int64_t tensors) {
  // This is the last point at which a lost rank stops the job.
  processes_.exchange("the commit");
  if (staging_) {
    const auto find_displaced = [&] {
      Destination now = find_destination_();
      accept_destination(now);
      return std::move(now.displaced);
    };
    staging_->commit(find_displaced, execution_.sync);
    staging_.reset();
  }
  if (upload_ && processes_.is_leader()) upload_->commit();
  report_.tensors = tensors;
  report_.notes = note_texts(notes_.all(), context_.speller());
  report_.warnings = warning_texts(notes_.all(), context_.speller());
  report_.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  return report_;
}

void Job::accept_destination(const Destination& destination) {
  Location nearest = folder_;
  while (!nearest.empty() && !is_present(nearest)) nearest = nearest.parent_path();
  if (!nearest.empty() && !is_folder(nearest)) {
    throw already_exists("{}: it is not a folder, so the output cannot go into it", nearest);
  }
  const Ancestors inputs(destination.displaced.empty() ? std::span<const Location>() : inputs_);
  for (const std::string& name : destination.displaced) {
    const Location path = folder_ / name;
    if (inputs.includes(path)) {
      throw already_exists("{}: it is part of the checkpoint, which is never changed", path)
          .with_hint("write somewhere else");
    }
    if (is_folder(path) && !is_link(path)) throw already_exists("{}: a folder is in the way", path);
  }
  if (!settings_.force && destination.is_forced && !destination.displaced.empty() &&
      !folder_.store().abilities().renames) {
    throw already_exists("{}: it cannot rename files, so these could not be replaced safely:",
                         folder_)
        .with_details(destination.displaced)
        .with_hint("remove them, or write somewhere else");
  }
  if (!settings_.force && !destination.is_forced &&
      !(destination.displaced.empty() && destination.hidden.empty())) {
    std::vector<std::string> existing = destination.displaced;
    existing.insert(existing.end(), destination.hidden.begin(), destination.hidden.end());
    for (std::string& name : existing) name = shown_path(folder_, name);
    throw already_exists("the output would replace, hide or be hidden by what already exists:")
        .with_details(existing)
        .with_hint(message("write somewhere else, or pass {}", option::kForce(true)));
  }
  if (!settings_.force && !destination.kept.empty()) {
    throw already_exists("{}: the folder is not empty: it has:", folder_)
        .with_details(destination.kept)
        .with_hint(message("write somewhere else, or pass {}", option::kForce(true)));
  }
  report_.removed.clear();
  for (const std::string& name : destination.displaced)
    report_.removed.emplace_back(shown_path(folder_, name));
}

void Job::require_same_plan(const Plan& plan) const {
  if (processes_.is_alone()) return;
  processes_.require_same(
      "the plan",
      formatted("{} {} {} {} {} {}", fingerprint_of(plan), step_.value_or(-1), settings_.dry_run,
                settings_.verify, settings_.sync, settings_.checksums));
}

/// Whether the folder already has every byte of the plan, and nothing that would have to go.
bool Job::is_already_written(const Plan& plan, const Destination& destination) {
  const auto place = [&](const Output& output) { return folder_ / output.name; };
  const auto has_its_size = [&](const Output& output) {
    return is_file(place(output)) && stamp_of(place(output)).size_bytes == output.size_bytes;
  };
  if (destination.displaced.size() > plan.outputs.size() ||
      !std::ranges::all_of(plan.outputs, has_its_size))
    return false;
  const ExecutionReport compared =
      write_share(plan.outputs, place,
                  {.sync = execution_.sync, .only_compares = true, .processes = processes_});
  if (compared.kept_files.size() < plan.outputs.size()) return false;
  record(compared);
  return true;
}

void Job::write_staged(const Plan& plan, const OutputCheck& check) {
  if (!processes_.is_leader()) {
    // NFS cannot remove a folder while a file in it is open, so this ends before the commit.
    const JoinedStaging staging(folder_, processes_.exchange("staging")[0].take_text());
    record(
        write_share(plan.outputs, std::bind_front(&JoinedStaging::path_for, &staging), execution_));
    watch_.require_unchanged();
    return;
  }
  Staging& staging = staging_.emplace(folder_);
  if (settings_.resume) staging.keep_on_failure();
  const int64_t kept_bytes = staging.clear_abandoned(settings_.resume ? std::span(plan.outputs)
                                                                      : std::span<const Output>());
  if (kept_bytes > 0)
    report(Note{formatted("resuming with {} of staged files", human_bytes(kept_bytes))});
  if (const std::optional<Error> lack = lack_of_room(folder_, plan.size_bytes() - kept_bytes))
    throw Error(*lack);
  // Other ranks may still be writing when this one fails.
  if (!processes_.is_alone()) staging.keep_on_failure();
  processes_.exchange("staging", Packet().put_text(staging.name()));
  record(write_share(plan.outputs, std::bind_front(&Staging::path_for, &staging), execution_));
  if (settings_.resume && execution_.sync) sync_names(folder_, {});
  run_check(check, staging.seal(plan.outputs));
}

void Job::take_over_upload(const Plan& plan, Destination& destination) {
  other_marks_ = marks_over(folder_, top_level_names(plan));
  if (!other_marks_.empty() && !settings_.resume && !settings_.force) {
    throw already_exists("{}: another job is writing here, or was killed while it did",
                         other_marks_[0])
        .with_hint(
            message("if that job is dead, pass {} to keep what it wrote, or {} to start again",
                    option::kResume(true), option::kForce(true)));
  }
  if (other_marks_.empty() || !settings_.resume) return;
  // Only what the other job was writing is this one's to replace, and never an input.
  std::set<std::string> covered;
  for (const Location& mark : other_marks_) covered.merge(names_covered_by(mark));
  const Ancestors inputs(inputs_);
  std::set<std::string> own;
  for (const Output& output : plan.outputs) {
    const std::string top = *Path(output.name).begin();
    if (covered.contains(top) && !inputs.includes(folder_ / output.name))
      own.insert({top, output.name});
  }
  for (std::vector<std::string>* names : {&destination.displaced, &destination.kept})
    std::erase_if(*names, [&](const std::string& name) { return own.contains(name); });
}

std::vector<Output> Job::outputs_left(const Plan& plan, const Destination& destination) {
  if (!settings_.resume || other_marks_.empty()) return plan.outputs;
  const auto place = [&](const Output& output) { return folder_ / output.name; };
  std::vector<Output> there = plan.outputs;
  const std::set displaced(destination.displaced.begin(), destination.displaced.end());
  // An index is always written again, so that it still comes last.
  std::erase_if(there, [&](const Output& output) {
    return is_index_file(output.name) || displaced.contains(output.name) ||
           !is_file(place(output)) || stamp_of(place(output)).size_bytes != output.size_bytes;
  });
  const ExecutionReport compared =
      write_share(there, place, {.only_compares = true, .processes = processes_});
  record(compared);
  const std::set kept(compared.kept_files.begin(), compared.kept_files.end());
  std::vector<Output> left = plan.outputs;
  std::erase_if(left, [&](const Output& output) { return kept.contains(place(output).string()); });
  return left;
}

/// Without renames, a mark and the order of the files keep an unfinished output from looking whole.
void Job::write_in_place(const Plan& plan, const Destination& destination,
                         const OutputCheck& check) {
  const auto place = [&](const Output& output) { return folder_ / output.name; };
  // Each rank looks at the folder only while no other changes it.
  const auto in_turn = [&](std::string_view topic, const std::function<Packet()>& by_leader) {
    processes_.exchange(topic);
    Packet result = processes_.exchange(topic, processes_.is_leader() ? by_leader() : Packet())[0];
    if (!processes_.is_leader()) folder_.store().refresh();
    return result;
  };
  Packet mark = in_turn("the mark", [&] {
    return Packet().put_text(set_mark(folder_, top_level_names(plan), other_marks_).filename());
  });
  // Other ranks may still be writing when this one fails.
  upload_.emplace(folder_ / mark.take_text(),
                  /*is_kept=*/settings_.resume || !processes_.is_alone() || !other_marks_.empty() ||
                      !destination.displaced.empty());
  const std::vector<Output> outputs = outputs_left(plan, destination);
  in_turn("the start", [&] {
    std::set<Location> old;
    for (const std::string& name : destination.displaced) old.insert(folder_ / name);
    for (const Output& output : other_marks_.empty() ? std::vector<Output>() : outputs) {
      if (is_file(place(output))) old.insert(place(output));
    }
    remove_files({old.begin(), old.end()});
    return Packet();
  });

  // A lone file of weights needs no index to look whole, so it stands for one.
  const bool has_lone_file = std::ranges::count_if(plan.outputs, &Output::holds_weights) == 1;
  const auto is_last = [&](const Output& output) {
    return is_index_file(output.name) || (has_lone_file && output.holds_weights);
  };
  std::vector<Output> data;
  std::vector<Output> indexes;
  for (const Output& output : outputs) (is_last(output) ? indexes : data).push_back(output);
  ExecutionOptions options = execution_;
  options.on_created = std::bind_front(&Upload::add, &*upload_);
  record(write_share(data, place, options));
  watch_.require_unchanged();
  try {
    for (const Output& index : indexes) record(write_share({index}, place, options));
    if (report_.is_verified) folder_.store().refresh();
    run_check(check, folder_);
  } catch (const Error&) {
    upload_->withdraw(mapped(indexes, place));
    throw;
  }
}

ExecutionReport Job::write_share(const std::vector<Output>& outputs, const Placer& place,
                                 const ExecutionOptions& options) const {
  const ExecutionReport own = reshard::execute({processes_.share_of(outputs, &Output::size_bytes)},
                                               place, options, context_);
  Packet packet;
  packet.put_number(own.checked_bytes).put_number(own.unchecked_bytes).put_texts(own.kept_files);
  ExecutionReport total;
  for (Packet& one : processes_.exchange("the report", packet.put_texts(own.notes))) {
    total.checked_bytes += one.take_number();
    total.unchecked_bytes += one.take_number();
    append(total.kept_files, one.take_texts());
    append(total.notes, one.take_texts());
  }
  return total;
}

void Job::run_check(const OutputCheck& check, const Location& folder) const {
  if (report_.is_verified && processes_.is_leader()) {
    reading(folder, [&] { check(folder); });
    context_.open_files().close_all();
  }
  watch_.require_unchanged();
}

void Job::record(const ExecutionReport& execution) {
  report_.checked_bytes += execution.checked_bytes;
  report_.unchecked_bytes += execution.unchecked_bytes;
  report_.kept_files += std::ssize(execution.kept_files);
  for (const std::string& text : execution.notes) warn(text);
}

}  // namespace reshard
