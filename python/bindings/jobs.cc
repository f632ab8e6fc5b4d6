#include "bindings.h"
#include "compat/merge_weights.h"
#include "compat/modelscope_rank.h"
#include "jobs/convert/convert.h"
#include "jobs/convert/merge.h"
#include "jobs/report_json.h"
#include "reshard/reshard.h"

namespace reshard::python {
namespace {

template <typename Run>
std::string together(const ProcessGroup& processes, const Run& run) {
  std::string result;
  processes.run([&] { result = to_json(run()); });
  return result;
}

}  // namespace

// Results cross as the JSON that the command prints, so the two cannot drift apart.
void bind_jobs(nb::module_& module) {
  module.def(
      "merge",
      [](const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
         const JobSettings& settings, const ProcessGroup& processes) {
        return together(processes,
                        [&] { return merge(checkpoint, out, options, Job(settings, processes)); });
      },
      WithoutGil());
  module.def(
      "convert",
      [](const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
         const JobSettings& settings, const ProcessGroup& processes) {
        return together(
            processes, [&] { return convert(checkpoint, out, options, Job(settings, processes)); });
      },
      WithoutGil());
  module.def(
      "merge_weights",
      [](const fs::path& checkpoint, const fs::path& out, bool safe_serialization,
         bool remove_checkpoint_dir) {
        const JobSettings settings{.on_progress = [](int64_t, int64_t) { check_signals(); }};
        return to_json(
            merge_weights(checkpoint, out, {safe_serialization, remove_checkpoint_dir}, settings));
      },
      WithoutGil());
  module.def(
      "write_modelscope_rank",
      [](const fs::path& checkpoint, const fs::path& out, int64_t rank, int64_t world_size,
         const std::map<std::string, Dims>& parameters, const std::map<std::string, Dims>& buffers,
         const std::map<std::string, std::pair<int64_t, int64_t>>& cuts) {
        LiveRank live{rank, world_size, parameters, buffers};
        for (const auto& [name, cut] : cuts) live.cuts[name] = {cut.first, cut.second};
        const JobSettings settings{.on_progress = [](int64_t, int64_t) { check_signals(); }};
        return to_json(write_modelscope_rank(checkpoint, out, live, settings));
      },
      WithoutGil());
  module.def(
      "inspect",
      [](const fs::path& checkpoint, const SourceOptions& options, bool with_tensors, bool with_map,
         bool with_digests, const JobSettings& settings) {
        Inspection inspection = inspect(checkpoint, options, with_map);
        if (with_digests)
          inspection.digests =
              digest(checkpoint, options, {settings.threads, settings.on_progress});
        return to_json(inspection, with_tensors);
      },
      WithoutGil());
  module.def(
      "verify",
      [](const fs::path& checkpoint, const SourceOptions& options, bool is_quick,
         const JobSettings& settings, const ProcessGroup& processes) {
        return together(processes, [&] {
          return verify(checkpoint, options, is_quick, {settings.threads, settings.on_progress},
                        processes);
        });
      },
      WithoutGil());
  module.def(
      "diff",
      [](const fs::path& a, const fs::path& b, const DiffOptions& options,
         const JobSettings& settings) {
        return to_json(diff(a, b, options, {settings.threads, settings.on_progress}));
      },
      WithoutGil());
}

}  // namespace reshard::python
