#include "cli/command.h"

#include <atomic>
#include <csignal>
#include <cstdio>

#include "base/note.h"
#include "base/text.h"
#include "cli/arguments.h"
#include "cli/progress.h"
#include "jobs/inspect/inspect.h"
#include "jobs/report_json.h"
#include "storage/files.h"
#include "storage/local_store.h"

namespace reshard::cli {
namespace {

constexpr int kFindingStatus = 1;
constexpr int kErrorStatus = 2;

std::atomic<int> received_signal = 0;

void defer_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    // What nohup ignores stays ignored.
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int received) { received_signal = received; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);  // A second one kills at once.
    sigaction(number, &action, nullptr);
  }
}

/// Lets a job clean up after Ctrl-C or a scheduler's SIGTERM. The first call defers those signals,
/// and a later call throws if one has arrived.
void throw_if_interrupted() {
  [[maybe_unused]] static const bool are_deferred = (defer_signals(), true);
  if (received_signal != 0)
    throw Error(ErrorKind::kCancelled, "interrupted; there is no new output");
}

/// A reader that has gone away, as `head` does, is no error.
void print_result(std::string_view text) {
  const bool is_written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size();
  if ((std::fflush(stdout) != 0 || !is_written) && errno != EPIPE) {
    throw cannot("standard output", "write to it", {errno, std::generic_category()});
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

/// Runs the job with notes and progress on standard error. The bar is gone when this returns.
Result run_with_progress(Request request, const Frontend& frontend, const ProcessGroup& processes) {
  Progress progress(request.get<OtherOptions>().is_quiet || !processes.is_leader());
  // Only a job that writes has something to clean up. In a process group, a rank that dies at once
  // keeps no other waiting, but it must still abort its uploads.
  const bool has_url = std::ranges::any_of(
      request.paths, [](const Path& path) { return !scheme_of(path.native()).empty(); });
  const bool cleans_up =
      (processes.is_alone() || has_url) && request.verb != Verb::kDiff && !request.paths[1].empty();
  auto& settings = request.get<JobSettings>();
  settings.on_note = [&](const std::string& note) { progress.note(note); };
  settings.on_progress = [&](int64_t done_bytes, int64_t total_bytes) {
    if (cleans_up) throw_if_interrupted();
    progress.update(done_bytes, total_bytes);
  };
  return request.run(frontend, processes);
}

/// A job that writes has shown its notes while it ran.
void print_notes(const JobReport& report, bool /*is_quiet*/) { print_warnings(report.warnings); }

void print_notes(const auto& result, bool is_quiet) {
  print_warnings(warning_texts(result.notes, spell_as_flag));
  Progress progress(is_quiet);
  for (const Note& note : result.notes) {
    if (note.level == Note::Level::kNormal) progress.note(note.brief(spell_as_flag));
  }
}

bool has_findings(const Result& result) {
  const auto* verdict = std::get_if<Verdict>(&result);
  const auto* comparison = std::get_if<Comparison>(&result);
  return (verdict != nullptr && !verdict->problems.empty()) ||
         (comparison != nullptr && !comparison->mismatches.empty());
}

int run(const Request& request, const Frontend& frontend, const ProcessGroup& processes) {
  const Verb verb = request.verb;
  const bool is_shared = verb == Verb::kMerge || verb == Verb::kConvert || verb == Verb::kAverage ||
                         verb == Verb::kVerify;
  if (!is_shared && !processes.is_leader()) return 0;
  if (request.get<InspectOptions>().with_rules) {
    print_result(inspect_rules(make_context({}, frontend)->locate(request.paths[0]),
                               request.get<SourceOptions>()));
    return 0;
  }
  const Result result =
      run_with_progress(request, frontend, is_shared ? processes : ProcessGroup());
  const int status = has_findings(result) ? kFindingStatus : 0;
  if (!processes.is_leader()) return status;
  const auto& output = request.get<OtherOptions>();
  std::visit([&](const auto& one) { print_notes(one, output.is_quiet); }, result);
  if (output.prints_json) {
    print_result(to_json(result, spell_as_flag, output.lists_tensors));
  } else if (!output.is_quiet || status != 0 || verb == Verb::kInspect) {
    print_result(summary_of(result, request));
  }
  return status;
}

}  // namespace

int run_command(int argc, const char* const* argv, const ProcessGroup& processes,
                const StoreOpener& open_store) {
  // A closed pipe or a file size limit then makes the write fail, and does not kill the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  Request request;
  const auto failed = [&](const Error& unspelled) {
    const Error error = unspelled.spelled(spell_as_flag);
    // The error is printed before the other ranks are told, since they may not listen for hours.
    std::fputs(formatted("error: {}\n", error.what()).c_str(), stderr);
    if (request.get<OtherOptions>().prints_json && processes.is_leader())
      std::fputs(to_json(error).c_str(), stdout);
    std::fflush(stdout);
    // Shells expect an interrupted process to die of its signal.
    if (received_signal != 0) std::raise(received_signal);
    processes.give_up(error);
    return kErrorStatus;
  };
  try {
    const std::optional<std::string> text = parse_arguments(argc, argv, request);
    if (text && processes.is_leader()) print_result(*text);
    if (!text && !open_store) hand_over_for_urls(request, argv);
    const int status =
        text ? 0 : run(request, {.speller = spell_as_flag, .open_store = open_store}, processes);
    processes.finish();
    return status;
  } catch (const Error& error) {
    return failed(error);
  } catch (const std::bad_alloc&) {
    return failed(system_failure("{}: out of memory", request.paths[0]));
  } catch (const std::exception& error) {
    return failed(system_failure("{}: {}", request.paths[0], error.what()));
  }
}

}  // namespace reshard::cli
