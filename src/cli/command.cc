#include "cli/command.h"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <set>

#include "base/text.h"
#include "cli/arguments.h"
#include "cli/interrupts.h"
#include "cli/progress.h"
#include "cli/summaries.h"
#include "jobs/convert/convert.h"
#include "jobs/report_json.h"

namespace reshard::cli {
namespace {

constexpr int kFindingStatus = 1;
constexpr int kErrorStatus = 2;

/// A reader that has gone away, as `head` does, is no error.
void print_result(std::string_view text) {
  const bool is_written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size();
  if ((std::fflush(stdout) != 0 || !is_written) && errno != EPIPE) {
    throw system_failure("standard output", "write to it", {errno, std::generic_category()});
  }
}

void print_warnings(std::span<const std::string> warnings) {
  constexpr size_t kMostShown = 10;
  for (const std::string& warning : warnings.first(std::min(warnings.size(), kMostShown)))
    std::fputs(formatted("warning: {}\n", printable(warning)).c_str(), stderr);
  if (warnings.size() > kMostShown)
    std::fputs(formatted("warning: and {} more, which --json lists\n", warnings.size() - kMostShown)
                   .c_str(),
               stderr);
}

void print_notes(std::span<const Note> notes, const Arguments& arguments) {
  Progress progress(arguments.quiet);
  std::set<std::string> shown;
  for (const Note& note : notes) {
    if (!note.is_routine() && shown.insert(note.brief()).second) progress.note(note.brief());
  }
}

/// Gives `read` the settings for a scan, with a progress bar that is gone when it returns.
template <typename Read>
auto with_progress(const Arguments& arguments, const Read& read) {
  Progress progress(arguments.quiet);
  return read(
      ScanSettings{arguments.settings.threads, std::bind_front(&Progress::update, &progress)});
}

template <typename Result>
int print_findings(const Result& result, bool has_any, const Arguments& arguments) {
  print_notes(result.notes, arguments);
  if (arguments.json || has_any || !arguments.quiet)
    print_result(arguments.json ? to_json(result) : summary_of(result));
  return has_any ? kFindingStatus : 0;
}

int run_verify(const Arguments& arguments, const ProcessGroup& processes) {
  const Verdict verdict = with_progress(arguments, [&](const ScanSettings& settings) {
    return verify(arguments.checkpoint, arguments.source, arguments.quick, settings, processes);
  });
  if (!processes.is_leader()) return verdict.problems.empty() ? 0 : kFindingStatus;
  return print_findings(verdict, !verdict.problems.empty(), arguments);
}

int run_diff(const Arguments& arguments) {
  const Comparison comparison = with_progress(arguments, [&](const ScanSettings& settings) {
    return diff(arguments.checkpoint, arguments.out, arguments.diff, settings);
  });
  print_warnings(comparison.warnings);
  return print_findings(comparison, !comparison.mismatches.empty(), arguments);
}

void run_inspect(const Arguments& arguments) {
  if (arguments.print_rules) {
    print_result(inspect_rules(arguments.checkpoint, arguments.source));
    return;
  }
  Inspection inspection = inspect(arguments.checkpoint, arguments.source, arguments.draw_map);
  if (arguments.digest) {
    inspection.digests = with_progress(arguments, [&](const ScanSettings& settings) {
      return digest(arguments.checkpoint, arguments.source, settings);
    });
  }
  print_notes(inspection.notes, arguments);
  print_result(arguments.json ? to_json(inspection, arguments.list_tensors)
                              : summary_of(inspection, arguments.list_tensors));
}

JobReport run_job(const Arguments& arguments, const ProcessGroup& processes) {
  Progress progress(arguments.quiet);
  JobSettings settings = arguments.settings;
  settings.on_note = [&](const std::string& note) { progress.note(note); };
  settings.on_progress = [&](int64_t done_bytes, int64_t total_bytes) {
    // A process group has nothing to clean up, and a rank that dies at once keeps no other waiting.
    if (processes.is_alone()) throw_if_interrupted();
    progress.update(done_bytes, total_bytes);
  };
  if (arguments.verb == Verb::kMergeWeights) {
    return merge_weights(arguments.checkpoint, arguments.out, arguments.merge_weights, settings);
  }
  if (arguments.verb == Verb::kConvert) {
    return convert(arguments.checkpoint, arguments.out, arguments.convert,
                   Job(settings, processes));
  }
  return merge(arguments.checkpoint, arguments.out, arguments.merge, Job(settings, processes));
}

int run(const Arguments& arguments, const ProcessGroup& processes) {
  if (arguments.verb == Verb::kVerify) return run_verify(arguments, processes);
  if (!processes.is_leader()) {
    if (arguments.verb == Verb::kMerge || arguments.verb == Verb::kConvert)
      run_job(arguments, processes);
    return 0;
  }
  if (arguments.verb == Verb::kDiff) return run_diff(arguments);
  if (arguments.verb == Verb::kPrint) {
    print_result(arguments.text);
  } else if (arguments.verb == Verb::kInspect) {
    run_inspect(arguments);
  } else {
    const JobReport report = run_job(arguments, processes);
    print_warnings(report.warnings);
    if (arguments.json || !arguments.quiet)
      print_result(arguments.json ? to_json(report) : summary_of(report));
  }
  return 0;
}

void print_failure(const Error& error, const Arguments& arguments) {
  std::fputs(formatted("error: {}\n", error.what()).c_str(), stderr);
  if (arguments.json) std::fputs(to_json(error).c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

int run_command(int argc, const char* const* argv, const ProcessGroup& processes) {
  // Both then come back as errors from the call that caused them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  Arguments arguments;
  const auto failed = [&](const Error& error) {
    arguments.json = arguments.json && processes.is_leader();
    // First, since the others may not listen for hours.
    print_failure(error, arguments);
    die_if_interrupted();
    processes.give_up(error);
    return kErrorStatus;
  };
  try {
    parse_arguments(argc, argv, arguments);
    arguments.quiet = arguments.quiet || !processes.is_leader();
    const int status = run(arguments, processes);
    processes.finish();
    return status;
  } catch (const Error& error) {
    return failed(error);
  } catch (const std::bad_alloc&) {
    return failed({ErrorKind::kSystem, arguments.checkpoint + ": out of memory"});
  } catch (const std::exception& error) {
    return failed({ErrorKind::kSystem, formatted("{}: {}", arguments.checkpoint, error.what())});
  }
}

}  // namespace reshard::cli
