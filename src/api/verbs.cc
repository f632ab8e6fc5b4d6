// Each call of the C++ API gets a context of its own.
#include "jobs/average/average.h"
#include "jobs/convert/convert.h"
#include "jobs/convert/merge.h"
#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
#include "jobs/verify/verify.h"
#include "reshard/reshard.h"
#include "storage/local_store.h"

namespace reshard {

JobReport merge(const Path& checkpoint, const Path& out, const MergeOptions& options,
                const JobSettings& settings) {
  const std::shared_ptr<Context> context = make_context(settings);
  return merge(context->locate(checkpoint), context->locate(out), options);
}

JobReport convert(const Path& checkpoint, const Path& out, const ConvertOptions& options,
                  const JobSettings& settings) {
  const std::shared_ptr<Context> context = make_context(settings);
  return convert(context->locate(checkpoint), context->locate(out), options);
}

JobReport average(const std::vector<Path>& checkpoints, const Path& out,
                  const AverageOptions& options, const JobSettings& settings) {
  const std::shared_ptr<Context> context = make_context(settings);
  return average(mapped(checkpoints, [&](const Path& path) { return context->locate(path); }),
                 context->locate(out), options);
}

Comparison diff(const Path& a, const Path& b, const DiffOptions& options,
                const JobSettings& settings) {
  const std::shared_ptr<Context> context = make_context(settings);
  return diff(context->locate(a), context->locate(b), options);
}

Inspection inspect(const Path& checkpoint, const InspectOptions& options,
                   const JobSettings& settings) {
  return inspect(make_context(settings)->locate(checkpoint), options);
}

Verdict verify(const Path& checkpoint, const VerifyOptions& options, const JobSettings& settings) {
  return verify(make_context(settings)->locate(checkpoint), options);
}

std::vector<PartDigest> digest(const Path& checkpoint, const SourceOptions& options,
                               const JobSettings& settings) {
  return digest(make_context(settings)->locate(checkpoint), options);
}

}  // namespace reshard
