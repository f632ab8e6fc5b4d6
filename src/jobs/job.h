// What the jobs that write have in common: settings, the report, and getting a plan safely to disk.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "core/checkpoint.h"
#include "engine/executor.h"
#include "engine/input_file.h"
#include "engine/scanner.h"
#include "engine/staging.h"

namespace reshard {

struct Destination {
  fs::path folder;
  /// Files there that the output replaces, or that would hide it. They go, in this order.
  std::vector<std::string> displaced;
  /// Files there that the output would hide. They stay.
  std::vector<std::string> hidden;
  /// What else is there, for an output that wants a folder of its own. It stays.
  std::vector<std::string> kept;
  /// Whether folders may be displaced too.
  bool replaces_folders = false;
  /// Set if the source is about to be removed.
  bool is_only_copy = false;
};

/// Looks at what is in the way. It is asked again once no other job can change that.
using Survey = std::function<Destination()>;

/// Throws unless the output in `folder` is right.
using OutputCheck = std::function<void(const fs::path& folder, const ScanSettings&)>;

class Job {
 public:
  /// Each rank of a team writes some of the files, and the leader moves them into place.
  explicit Job(JobSettings settings, Team team = {})
      : settings_(std::move(settings)), team_(std::move(team)) {}

  /// Reports what was opened and what its reader had to say.
  void introduce(const Checkpoint& source);
  /// Keeps the output from replacing any of its files.
  void protect(const Checkpoint& input);
  void note(std::string text);
  void warn(std::string text) { report_.warnings.push_back(std::move(text)); }

  /// Checks the destination, then writes the plan or, in a dry run, only rehearses it. `check`
  /// runs if the settings ask for it, before the output is moved into place.
  void write(const Plan& plan, const Survey& survey, const OutputCheck& check = {});
  bool verifies() const { return settings_.verify; }

  JobReport finish(int64_t tensors) &&;

 private:
  void check_destination(const Destination& destination) const;
  void announce(const Plan& plan, const Destination& destination);
  void require_same_plan(const Plan& plan) const;
  ExecutionOptions execution_options(const Destination& destination) const;
  void prepare(Staging& staging, const Plan& plan, const fs::path& folder);
  void follow(const Plan& share, const fs::path& folder, const ExecutionOptions& options);
  void take(ExecutionReport execution);

  JobSettings settings_;
  Team team_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<fs::path> inputs_;
  std::optional<int64_t> step_;
  InputWatch watch_;
  JobReport report_;
};

/// An output path without ".." after folders that do not exist yet, which would hide what is there.
fs::path resolved_output(const fs::path& out);

std::vector<std::string> file_names(std::span<const fs::path> paths);

}  // namespace reshard
