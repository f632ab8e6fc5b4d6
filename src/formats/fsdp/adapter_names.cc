#include "formats/fsdp/adapter_names.h"

#include <algorithm>
#include <map>

#include "formats/fsdp/driver.h"
#include "models/adapter_base.h"
#include "state/adapter.h"
#include "state/names.h"

namespace reshard {
namespace {

bool has_live_names(const Checkpoint& checkpoint) {
  return !live_adapters_in(checkpoint.weights()).empty();
}

/// The weights in a save of the new job, keyed by `common_adapter_name`.
using JobWeights = std::map<std::string, NamedTensor>;

JobWeights weights_of_job(const Checkpoint& job) {
  JobWeights weights;
  for (const NamedTensor& weight : job.weights())
    weights.emplace(common_adapter_name(weight.name), weight);
  return weights;
}

/// accelerate loads an adapter without a check for names that are missing or left over.
void require_same_adapter(const Checkpoint& checkpoint, const Checkpoint& job,
                          bool needs_every_name) {
  JobWeights of_job = weights_of_job(job);
  std::vector<std::string> mismatches;
  for (const auto& [name, tensor] : checkpoint.weights()) {
    const auto match = of_job.extract(common_adapter_name(name));
    if (!match && is_added_by_adapter(name)) {
      mismatches.push_back(formatted("'{}' is not in the job", name));
    } else if (match && match.mapped().tensor.shape() != tensor.shape()) {
      mismatches.push_back(formatted("'{}' has the shape {}, but the job has {}", name,
                                     to_string(tensor.shape()),
                                     to_string(match.mapped().tensor.shape())));
    }
  }
  for (const auto& [common_name, weight] : of_job) {
    if (repeats_embedding_tokens(weight.name, job)) continue;
    if (needs_every_name || is_added_by_adapter(weight.name) || weight.name.ends_with(".bias"))
      mismatches.push_back(formatted("'{}' is missing", weight.name));
  }
  if (mismatches.empty()) return;
  throw usage_error("the adapter does not match that of {}:", job.origin.path)
      .with_details(mismatches)
      .with_hint(message("{} must be a save of a job with the same adapter", option::kLike));
}

void take_names_of_job(Checkpoint& checkpoint, const Checkpoint& job) {
  const JobWeights of_job = weights_of_job(job);
  for (Parameter& parameter : checkpoint.parameters) {
    if (const auto match = of_job.find(common_adapter_name(parameter.name)); match != of_job.end())
      parameter.name = match->second.name;
  }
}

/// A SHARDED load fails at any name that peft asks for and the files lack.
void require_adapted_embeddings(const Checkpoint& checkpoint) {
  const std::optional<std::string> missing = missing_embedding_in(checkpoint.weights());
  if (!missing) return;
  throw unsupported("{}: it lacks the frozen '{}', which a SHARDED save has with its adapter",
                    checkpoint.origin.path, *missing)
      .with_hint(message("pass {}", option::kTo("fsdp-full")));
}

/// An optimizer that was saved by position got the weights' saved names from the reader, but the
/// job's optimizer has the live names.
void give_optimizer_live_names(Checkpoint& checkpoint, const std::optional<Checkpoint>& job) {
  if (!checkpoint.optimizer || !checkpoint.optimizer->has_names) return;
  const JobWeights of_job = job && has_live_names(*job) ? weights_of_job(*job) : JobWeights();
  const Settings config = json_beside(checkpoint, "adapter_config.json");
  const bool is_named_after_saved_weights =
      !has_live_names(checkpoint) &&
      std::ranges::all_of(checkpoint.parameters, [](const Parameter& one) {
        return one.optimizer_name.empty() || one.optimizer_name == one.name;
      });
  const auto rename = [&](std::string& name) {
    const std::string before = name;
    const auto match = of_job.find(common_adapter_name(name));
    if (match == of_job.end()) {
      if (is_named_after_saved_weights && !name.empty()) name = live_adapter_name(name, config);
    } else if (without_wrappers(match->second.name) != without_wrappers(name)) {
      name = without_wrappers(match->second.name);
    }
    if (name != before) checkpoint.optimizer->as_saved.clear();
  };
  for (Parameter& parameter : checkpoint.parameters) rename(parameter.optimizer_name);
  for (OptimizerGroup& group : checkpoint.optimizer->groups)
    std::ranges::for_each(group.members, rename);
}

void note_who_loads_full(const Checkpoint& checkpoint, Notes& notes) {
  if (has_live_names(checkpoint)) {
    notes.warn(
        message("the adapter has the names that FSDP2 loads from accelerate 1.16 on, and that peft "
                "skips under FSDP1; for FSDP1, pass {} with a FULL save of the new job",
                option::kLike));
  } else {
    notes.add(
        message("the adapter has the names that FSDP1 loads; for FSDP2 from accelerate 1.16 on, "
                "pass {} with a FULL save of the new job",
                option::kLike));
  }
}

}  // namespace

void name_adapter(Checkpoint& checkpoint, const WriteOptions& options, const FormatInfo& format,
                  Notes& notes) {
  const std::optional<Checkpoint>& job = options.like;
  // A save in the other format shows the job's tensors, but not what this format calls them.
  const bool job_has_names =
      job && (job->origin.format == format || holds_base_model(job->weights()));
  if (job) {
    const bool are_several = live_adapters_in(checkpoint.weights()).size() > 1 ||
                             live_adapters_in(job->weights()).size() > 1;
    if (are_several) {
      throw ambiguous("{} cannot pair the weights of a model with more than one adapter",
                      option::kLike)
          .with_hint(message("leave {} out, and the names stay as they are", option::kLike));
    }
    if (has_live_names(checkpoint) && !has_live_names(*job))
      require_savable_adapter(checkpoint.weights(), json_beside(checkpoint, "adapter_config.json"));
    leave_out_base_model(checkpoint, *job, notes);
    const bool is_strict =
        holds_base_model(job->weights()) || (job_has_names && format != kFsdpFullFormat);
    require_same_adapter(checkpoint, *job, /*needs_every_name=*/is_strict);
  }
  give_optimizer_live_names(checkpoint, job);

  if (job_has_names) {
    take_names_of_job(checkpoint, *job);
  } else if (holds_base_model(checkpoint.weights())) {
    notes.add(
        message("this is a whole peft model, as accelerate's load_state takes it; for the Trainer, "
                "which loads only the adapter, pass {} with a save of the new job",
                option::kLike));
  } else if (format == kFsdpFullFormat) {
    if (checkpoint.origin.format != kFsdpFullFormat) note_who_loads_full(checkpoint, notes);
  } else if (has_live_names(checkpoint)) {
    require_savable_adapter(checkpoint.weights(), json_beside(checkpoint, "adapter_config.json"));
    require_adapted_embeddings(checkpoint);
    leave_out_base_remnants(checkpoint, notes);
    for (Parameter& one : checkpoint.parameters) one.name = without_adapter_name(one.name);
    notes.add("gave the adapter's weights the names that peft saves them under");
  }
}

}  // namespace reshard
