// What the jobs that write have in common: settings, the report, and getting a plan safely to disk.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <unordered_set>
#include <vector>

#include "core/checkpoint.h"
#include "engine/read/scanner.h"
#include "engine/write/executor.h"
#include "jobs/output/destination.h"
#include "storage/input_file.h"
#include "storage/staging.h"

namespace reshard {

/// Throws unless the output in `folder` is right.
using OutputCheck = std::function<void(const fs::path& folder, const ScanSettings&)>;

class Job {
 public:
  /// Each rank of a process group writes some of the files, and the leader moves them into place.
  explicit Job(JobSettings settings, ProcessGroup processes = {})
      : settings_(std::move(settings)), processes_(std::move(processes)) {}

  /// Reports what was opened and what its reader had to say.
  void introduce(const Checkpoint& source);
  /// Keeps the output from replacing any of its files.
  void protect(const Checkpoint& input);
  /// The same for a file that an option names. An empty path stands for none.
  void protect(const fs::path& file);
  /// Each note and each warning is reported once, however often it is made.
  void note(const Note& note);
  void warn(std::string text);
  /// Runs a step that changes a checkpoint, and reports the notes and warnings that it adds.
  void report_on(Checkpoint& checkpoint, const std::function<void()>& step);

  /// Puts back what a killed job had half replaced in `folder`. The source may lie there too, so
  /// this comes before it is read.
  void recover(const fs::path& folder) const;

  /// Checks the destination, then writes the plan or, in a dry run, only rehearses it. `check`
  /// runs if the settings ask for it, before the output is moved into place.
  void write(const Plan& plan, const DestinationFinder& find_destination,
             const OutputCheck& check = {});
  bool verifies() const { return settings_.verify; }

  JobReport finish(int64_t tensors) &&;

 private:
  void check_destination(const Destination& destination) const;
  void announce(const Plan& plan, const fs::path& folder);
  void announce_removals(const Destination& destination);
  bool finds_finished(const Plan& plan, const Destination& destination);
  void run_check(const OutputCheck& check, const fs::path& folder) const;
  void require_same_plan(const Plan& plan) const;
  ExecutionOptions execution_options(const Destination& destination) const;
  void prepare(Staging& staging, const Plan& plan, const fs::path& folder);
  void follow(const Plan& share, const fs::path& folder, const ExecutionOptions& options);
  void take(ExecutionReport execution);

  JobSettings settings_;
  ProcessGroup processes_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<fs::path> inputs_;
  std::optional<int64_t> step_;
  InputWatch watch_;
  JobReport report_;
  std::unordered_set<std::string> said_;
};

std::vector<std::string> file_names(std::span<const fs::path> paths);

}  // namespace reshard
