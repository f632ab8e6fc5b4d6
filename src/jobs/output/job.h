// The last two steps of every job that writes: executing a plan, and committing its files.
#pragma once

#include <chrono>

#include "core/checkpoint.h"
#include "engine/write/executor.h"
#include "jobs/output/destination.h"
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

  /// Protects and watches the source's files, and reports what its reader had to say.
  void add_source(const Checkpoint& source, const SourceOptions& options = {});
  /// Keeps the output from replacing the files of an input.
  void protect(const Checkpoint& input);
  void protect(const Location& file);
  /// Each note is reported once, however often it is given.
  void report(const Notes& notes);

  /// Checks the destination, and writes the plan where it cannot be seen yet. A dry run only opens
  /// the headers. `check` then looks at the files, if the settings ask for that.
  void execute(const Plan& plan, DestinationFinder find_destination, const OutputCheck& check = {});
  /// Moves the files into place. The report gives `tensors` as the number that was written.
  JobReport commit(int64_t tensors);

 private:
  void check_destination(const Destination& destination) const;
  void announce(const Plan& plan);
  void announce_removals(const Destination& destination);
  void require_same_plan(const Plan& plan) const;
  bool finds_finished(const Plan& plan, const Destination& destination);
  void write_staged(const Plan& plan, const OutputCheck& check);
  void write_in_place(const Plan& plan, const OutputCheck& check);
  /// Writes this rank's share of `outputs`, waits for the other ranks, and adds up all reports.
  ExecutionReport write_share(const std::vector<Output>& outputs, const Placer& place,
                              const ExecutionOptions& options) const;
  void run_check(const OutputCheck& check, const Location& folder) const;
  void take(const ExecutionReport& execution);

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
};

}  // namespace reshard
