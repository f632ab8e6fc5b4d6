#include "jobs/average/average.h"

#include <cmath>
#include <numeric>

#include "base/text.h"
#include "jobs/convert/convert.h"
#include "jobs/convert/steps.h"
#include "jobs/locate/read.h"
#include "transforms/arithmetic/average.h"

namespace reshard {
namespace {

/// The weights, scaled so that they add up to 1.
std::vector<double> normalized(std::vector<double> weights, size_t checkpoints) {
  if (checkpoints < 2) throw usage_error("an average needs at least two checkpoints and an output");
  if (weights.empty()) weights.assign(checkpoints, 1);
  if (weights.size() != checkpoints) {
    throw usage_error("{} has {} for {}", option::kWeights, counted(std::ssize(weights), "number"),
                      counted(static_cast<int64_t>(checkpoints), "checkpoint"));
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(sum) || sum <= 0 || std::ranges::min(weights) < 0)
    throw usage_error("{} takes finite numbers from 0, of which one must be larger",
                      option::kWeights);
  for (double& weight : weights) weight /= sum;
  return weights;
}

}  // namespace

JobReport average(std::span<const Location> checkpoints, const Location& out,
                  const AverageOptions& options, const ProcessGroup& processes) {
  const std::vector<double> weights = normalized(options.weights, checkpoints.size());
  ConvertOptions output = options.output;
  output.with_optimizer = false;
  const OutputPlace place = place_for(resolved_output(out), output);
  Job job(place.folder, processes);
  const auto located =
      mapped(checkpoints, [&](const Location& path) { return locate(path, output.source); });
  const Target& target = target_for(output, located[0].candidate.format, located[0].candidate.path);
  const ReadOptions reading = read_options(out.context(), output.source, {});

  const auto read = [&] {
    auto models = mapped(located, [&](const Located& one) { return read_checked(one, reading); });
    for (const Checkpoint& model : models) job.add_source(model, output.source);
    const WriteOptions with_like = write_options_for(models[0], output, target);
    return average_of(std::move(models), weights, with_like.translation());
  };
  return convert(read, target, output, job, place.file);
}

}  // namespace reshard
