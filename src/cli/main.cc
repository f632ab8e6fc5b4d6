#include <cerrno>
#include <csignal>
#include <cstdio>

#include "cli/arguments.h"
#include "cli/interrupts.h"
#include "cli/progress.h"
#include "cli/summaries.h"
#include "core/text.h"
#include "jobs/report_json.h"

namespace reshard::cli {
namespace {

constexpr int kErrorStatus = 2;

/// A reader that has gone away, as `head` does, is no error.
void print_result(std::string_view text) {
  const bool is_written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size();
  if ((std::fflush(stdout) != 0 || !is_written) && errno != EPIPE) {
    throw system_failure("standard output", "write to it", {errno, std::generic_category()});
  }
}

void run_inspect(const Arguments& arguments) {
  if (arguments.print_rules) {
    print_result(inspect_rules(arguments.checkpoint, arguments.source));
    return;
  }
  const Inspection inspection = inspect(arguments.checkpoint, arguments.source, arguments.draw_map);
  Progress progress(arguments.quiet);
  for (const std::string& note : inspection.notes) progress.note(note);
  print_result(arguments.json ? to_json(inspection, arguments.list_tensors)
                              : summary_of(inspection, arguments.list_tensors));
}

JobReport run_job(const Arguments& arguments) {
  Progress progress(arguments.quiet);
  JobSettings settings = arguments.settings;
  settings.on_note = [&](const std::string& note) { progress.note(note); };
  settings.on_progress = [&](int64_t done_bytes, int64_t total_bytes) {
    throw_if_interrupted();
    progress.update(done_bytes, total_bytes);
  };
  if (arguments.verb == Verb::kMergeWeights) {
    return merge_weights(arguments.checkpoint, arguments.out, arguments.merge_weights, settings);
  }
  if (arguments.verb == Verb::kConvert) {
    return convert(arguments.checkpoint, arguments.out, arguments.convert, settings);
  }
  return merge(arguments.checkpoint, arguments.out, arguments.merge, settings);
}

void run(const Arguments& arguments) {
  if (arguments.verb == Verb::kPrint) {
    print_result(arguments.text);
  } else if (arguments.verb == Verb::kInspect) {
    run_inspect(arguments);
  } else {
    const JobReport report = run_job(arguments);
    for (const std::string& warning : report.warnings) {
      std::fputs(formatted("warning: {}\n", printable(warning)).c_str(), stderr);
    }
    if (arguments.json || !arguments.quiet)
      print_result(arguments.json ? to_json(report) : summary_of(report));
  }
}

int fail(const Error& error, const Arguments& arguments) {
  std::fputs(formatted("error: {}\n", error.what()).c_str(), stderr);
  if (arguments.json) std::fputs(to_json(error).c_str(), stdout);
  std::fflush(stdout);
  die_if_interrupted();
  return kErrorStatus;
}

}  // namespace
}  // namespace reshard::cli

int main(int argc, char** argv) {
  using namespace reshard;
  // Both then come back as errors from the call that caused them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  cli::Arguments arguments;
  try {
    cli::parse_arguments(argc, argv, arguments);
    cli::run(arguments);
    return 0;
  } catch (const Error& error) {
    return cli::fail(error, arguments);
  } catch (const std::bad_alloc&) {
    return cli::fail({ErrorKind::kSystem, arguments.checkpoint + ": out of memory"}, arguments);
  } catch (const std::exception& error) {
    return cli::fail({ErrorKind::kSystem, formatted("{}: {}", arguments.checkpoint, error.what())},
                     arguments);
  }
}
