#include "options/request.h"

#include "jobs/convert/convert.h"
#include "jobs/convert/merge.h"
#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
#include "jobs/report_json.h"
#include "jobs/verify/verify.h"
#include "storage/local_store.h"

namespace reshard {
namespace {

ConvertOptions convert_options(const Request& request) {
  ConvertOptions options = request.get<ConvertOptions>();
  options.source = request.get<SourceOptions>();
  options.selection = request.get<Selection>();
  options.parallel = request.get<ModelParallel>();
  options.zero = request.get<ZeroOptions>();
  return options;
}

DiffOptions diff_options(const Request& request) {
  const auto& others = request.get<OtherOptions>();
  DiffOptions options = request.get<DiffOptions>();
  options.sources = {request.get<SourceOptions>(), others.source_b};
  options.sources[1].rules = options.sources[0].rules;
  options.sources[1].ignored_settings = options.sources[0].ignored_settings;
  options.selection = request.get<Selection>();
  if (others.atol || others.rtol)
    options.tolerance = {others.atol.value_or(0), others.rtol.value_or(0)};
  return options;
}

}  // namespace

MergeOptions Request::merge_options() const {
  MergeOptions options = get<MergeOptions>();
  options.source = get<SourceOptions>();
  options.selection = get<Selection>();
  return options;
}

Result Request::run(const Frontend& frontend, const ProcessGroup& processes) const {
  const std::shared_ptr<Context> context = make_context(get<JobSettings>(), frontend);
  const Location first = context->locate(paths[0]);
  const Location second = context->locate(paths[1]);
  const auto with_source = [&](auto options) {
    options.source = get<SourceOptions>();
    return options;
  };
  switch (verb) {
    case Verb::kMerge: return merge(first, second, merge_options(), processes);
    case Verb::kConvert: return convert(first, second, convert_options(*this), processes);
    case Verb::kVerify: return verify(first, with_source(get<VerifyOptions>()), processes);
    case Verb::kDiff: return diff(first, second, diff_options(*this));
    case Verb::kMergeWeights: return merge_weights(first, second, get<MergeWeightsOptions>());
    default: return inspect(first, with_source(get<InspectOptions>()));
  }
}

std::string Request::as_json(const Result& result, Speller speller) const {
  if (const auto* inspection = std::get_if<Inspection>(&result))
    return to_json(*inspection, get<OtherOptions>().lists_tensors, speller);
  if (const auto* verdict = std::get_if<Verdict>(&result)) return to_json(*verdict, speller);
  if (const auto* comparison = std::get_if<Comparison>(&result))
    return to_json(*comparison, speller);
  return to_json(std::get<JobReport>(result));
}

}  // namespace reshard
