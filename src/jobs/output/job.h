// The last two steps of every job that writes: executing a plan, and committing its files.
#pragma once

#include "engine/write/executor.h"
#include "jobs/output/destination.h"
#include "jobs/output/upload.h"
#include "storage/input_file.h"
#include "storage/staging.h"

namespace reshard {

/// Throws unless the output in `folder` is right.
using OutputCheck = std::function<void(const Location& folder)>;

/// Each rank of a process group writes some of the files, and the first rank commits them all. A
/// job that ends before its commit leaves nothing behind.
class Job {
 public:
  /// Puts back what a killed job had half replaced in the output's `folder`. The source may lie
  /// there too, so this comes before it is read.
  explicit Job(const Location& folder, ProcessGroup processes = {});

  const Location& folder() const { return folder_; }

  /// Keeps the output from replacing the source's files, watches them for changes, and reports the
  /// reader's notes.
  void add_source(const Checkpoint& source, const SourceOptions& options = {});
  /// Keeps the output from replacing the files of an input.
  void protect(const Checkpoint& input);
  void protect(const Location& file);
  /// Adds a note to the report and shows it to the user, unless it was reported before.
  void report(const Note& note);
  void report(const Notes& notes);
  void warn(Message text) { notes_.warn(std::move(text)); }

  /// Checks the destination, and writes the plan into hidden files. A dry run only opens the
  /// input's headers. If the settings ask for verification, `check` then looks at the files.
  void execute(const Plan& plan, DestinationFinder find_destination, const OutputCheck& check = {});
  /// Moves the files into place. The report gives `tensors` as the number that was written.
  JobReport commit(int64_t tensors);

 private:
  /// Throws unless the output may be written there. Records the files that it will displace.
  void accept_destination(const Destination& destination);
  void require_same_plan(const Plan& plan) const;
  bool is_already_written(const Plan& plan, const Destination& destination);
  void write_staged(const Plan& plan, const OutputCheck& check);
  /// Finds the marks of other jobs. With `resume`, their files are no longer in the way.
  void take_over_upload(const Plan& plan, Destination& destination);
  /// The outputs that the job which is resumed has not written, or not with the same bytes.
  std::vector<Output> outputs_left(const Plan& plan, const Destination& destination);
  void write_in_place(const Plan& plan, const Destination& destination, const OutputCheck& check);
  /// Writes this rank's share of `outputs`, waits for the other ranks, and adds up all reports.
  ExecutionReport write_share(const std::vector<Output>& outputs, const Placer& place,
                              const ExecutionOptions& options) const;
  void run_check(const OutputCheck& check, const Location& folder) const;
  void record(const ExecutionReport& execution);

  Location folder_;
  Context& context_ = folder_.context();
  const JobSettings& settings_ = context_.settings();
  ProcessGroup processes_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<Location> inputs_;
  std::optional<int64_t> step_;
  InputWatch watch_;
  Notes notes_;
  JobReport report_;
  DestinationFinder find_destination_;
  ExecutionOptions execution_;
  std::optional<Staging> staging_;
  std::vector<Location> other_marks_;
  std::optional<Upload> upload_;
};

}  // namespace reshard
