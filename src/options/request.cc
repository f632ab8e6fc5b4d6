#include "options/request.h"

#include "jobs/average/average.h"
#include "jobs/convert/convert.h"
#include "jobs/convert/merge.h"
#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
#include "jobs/locate/several_folders.h"
#include "jobs/verify/verify.h"
#include "storage/local_store.h"

namespace reshard {
namespace {

DiffOptions diff_options(const Request& request) {
  const auto& others = request.get<OtherOptions>();
  DiffOptions options = request.assembled<DiffOptions>();
  options.sources = {request.get<SourceOptions>(), others.source_b};
  options.sources[1].rules = options.sources[0].rules;
  options.sources[1].ignored_settings = options.sources[0].ignored_settings;
  if (others.atol || others.rtol)
    options.tolerance = {others.atol.value_or(0), others.rtol.value_or(0)};
  return options;
}

}  // namespace

void Request::set_paths(std::span<const std::string> all) {
  if (!all.empty()) paths[0] = all.front();
  if (all.size() < 2) return;
  paths[1] = all.back();
  further_paths.assign(all.begin() + 1, all.end() - 1);
}

std::vector<std::string> Request::all_paths() const {
  std::vector<std::string> all{paths[0], paths[1], get<ConvertOptions>().like};
  append(all, std::vector(further_paths));
  for (const SourceOptions& source : {get<SourceOptions>(), get<OtherOptions>().source_b}) {
    all.insert(all.end(), {source.rules, source.shapes});
    append(all, std::vector(source.with_folders));
  }
  return all;
}

Result Request::run(const Frontend& frontend, const ProcessGroup& processes) const {
  const std::shared_ptr<Context> context = make_context(get<JobSettings>(), frontend);
  // A bad URL is refused before any work is done.
  for (const std::string& path : all_paths()) context->locate(path);
  const auto locate_input = [&](const std::string& path) {
    return with_files_of_all_ranks(context->locate(path), processes);
  };
  const Location first = locate_input(paths[0]);
  const Location second = context->locate(paths[1]);
  switch (verb) {
    case Verb::kMerge: return merge(first, second, assembled<MergeOptions>(), processes);
    case Verb::kConvert: return convert(first, second, assembled<ConvertOptions>(), processes);
    case Verb::kAverage: {
      std::vector<Location> all{first};
      for (const std::string& path : further_paths) all.push_back(locate_input(path));
      return average(all, second, {get<AverageOptions>().weights, assembled<ConvertOptions>()},
                     processes);
    }
    case Verb::kVerify: return verify(first, assembled<VerifyOptions>(), processes);
    case Verb::kDiff: return diff(first, second, diff_options(*this));
    case Verb::kMergeWeights: return merge_weights(first, second, get<MergeWeightsOptions>());
    default: return inspect(first, assembled<InspectOptions>());
  }
}

}  // namespace reshard
