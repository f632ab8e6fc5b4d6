#include "options/request.h"

#include "jobs/average/average.h"
#include "jobs/convert/convert.h"
#include "jobs/convert/merge.h"
#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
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

Result Request::run(const Frontend& frontend, const ProcessGroup& processes) const {
  const std::shared_ptr<Context> context = make_context(get<JobSettings>(), frontend);
  const Location first = context->locate(paths[0]);
  const Location second = context->locate(paths[1]);
  switch (verb) {
    case Verb::kMerge: return merge(first, second, assembled<MergeOptions>(), processes);
    case Verb::kConvert: return convert(first, second, assembled<ConvertOptions>(), processes);
    case Verb::kAverage: {
      std::vector<Location> all{first};
      for (const std::string& path : further_paths) all.push_back(context->locate(path));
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
