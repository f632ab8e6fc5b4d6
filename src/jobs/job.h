// What the jobs that write have in common: settings, the report, and getting a plan safely to disk.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "core/checkpoint.h"
#include "engine/executor.h"

namespace reshard {

struct JobSettings {
  /// Zero picks a number for this machine.
  int threads = 0;
  bool checksums = true;
  bool first_replica = false;
  bool force = false;
  bool sync = false;
  bool dry_run = false;
  /// Told what is read, chosen and left out, before any byte moves.
  std::function<void(const std::string&)> on_note;
  /// Called on the caller's thread. Throwing from it stops the job, which cleans up.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
};

struct JobReport {
  struct File {
    fs::path path;
    int64_t size_bytes = 0;
  };

  std::string source_format;
  fs::path source;
  bool is_dry_run = false;
  fs::path folder;
  std::vector<File> files;
  int64_t tensors = 0;
  int64_t size_bytes = 0;
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;
  std::vector<Overflow> overflows;
  std::vector<std::string> notes;
  /// What may make the result other than the user expects.
  std::vector<std::string> warnings;
  double seconds = 0;
};

struct Destination {
  fs::path folder;
  /// Files there that the output replaces, or that would hide it. They go, in this order.
  std::vector<std::string> displaced;
  /// Files there that the output would hide. They stay.
  std::vector<std::string> hidden;
  /// Set if the source is about to be removed.
  bool is_only_copy = false;
};

class Job {
 public:
  explicit Job(const JobSettings& settings) : settings_(settings) {}

  /// Reports what was opened and what its reader had to say.
  void introduce(const Checkpoint& source);
  void note(std::string text);
  void warn(std::string text) { report_.warnings.push_back(std::move(text)); }

  /// Checks the destination, then writes the plan or, in a dry run, only rehearses it.
  void write(const Plan& plan, const Destination& destination);

  JobReport finish(int64_t tensors) &&;

 private:
  void check_destination(const Plan& plan, const Destination& destination) const;
  void take(ExecutionReport execution);

  const JobSettings& settings_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<fs::path> inputs_;
  JobReport report_;
};

/// The top-level keys of what a checkpoint holds besides its weights and optimizer.
std::vector<std::string> extra_keys(const Checkpoint& checkpoint);

std::vector<std::string> file_names(std::span<const fs::path> paths);

}  // namespace reshard
