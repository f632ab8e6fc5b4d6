#include "formats/megatron/driver.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/read.h"
#include "containers/json.h"
#include "formats/driver.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/grid.h"
#include "formats/megatron/read/read.h"
#include "formats/megatron/write/job.h"
#include "formats/megatron/write/write.h"
#include "models/megatron/args.h"
#include "models/megatron/run_config.h"
#include "models/rules/builtin.h"
#include "storage/input_file.h"
#include "transforms/for_target.h"

namespace reshard {
namespace {

bool is_rank_folder(std::string_view name) {
  return match_numbered("mp_rank_#", name) || match_numbered("mp_rank_#_#", name) ||
         match_numbered("mp_rank_#_#_#", name);
}

/// Other tools put a metadata.json beside a DCP too.
bool is_torch_dist(const Folder& folder) {
  constexpr int64_t kLargestFile = 4096;
  if (folder.has("common.pt") && (folder.has(".metadata") || folder.has("metadata.json")))
    return true;
  if (!folder.has("metadata.json") || !is_file(folder / "metadata.json")) return false;
  const SourcePtr file = open_file(folder / "metadata.json");
  const std::string head = file->read(0, std::min(file->size_bytes(), kLargestFile));
  return contains(decode_text(head), "sharded_backend");
}

std::vector<Candidate> detect_megatron(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kMegatronFormat,
                      .detail = "Megatron, torch format",
                      .priority = Candidate::Priority::kTraining};
  std::vector<std::string> ranks;
  std::ranges::copy_if(folder.names, std::back_inserter(ranks), is_rank_folder);
  if (is_torch_dist(folder)) {
    candidate.format = kMegatronDistFormat;
    candidate.detail = "Megatron, torch_dist format";
    std::ranges::copy_if(
        folder.names, std::back_inserter(candidate.members), [](const std::string& name) {
          return is_dcp_file(name) || is_one_of(name, {"metadata.json", "common.pt"});
        });
    candidate.read = std::bind_front(read_megatron_dist, folder.path);
  } else if (!ranks.empty()) {
    candidate.members = ranks;
    candidate.inner_files = {kRankFileName, kBuffersFileName};
    candidate.read = std::bind_front(read_megatron_torch, folder.path, ranks);
  } else if (folder.has(kRankFileName)) {
    candidate.members = {kRankFileName};
    if (folder.has(kBuffersFileName)) candidate.members.emplace_back(kBuffersFileName);
    candidate.read =
        std::bind_front(read_megatron_torch, folder.path, std::vector<std::string>{""});
  } else {
    return {};
  }
  for (const char* name : {kTrainStateName, kRunConfigName}) {
    if (folder.has(name)) candidate.members.emplace_back(name);
  }
  follow_pointer(folder, kTrackerName, candidate);
  return {candidate};
}

/// Another framework's optimizer can take its groups and its scheduler only from the new job.
void require_job_with_optimizer(const Checkpoint& source, const Checkpoint* job) {
  if (job != nullptr && job->optimizer && describes_model(args_of(*job))) return;
  throw unsupported(
      "{}: the optimizer's state cannot be carried, since its groups are not Megatron's",
      source.origin.path)
      .with_hint(message("pass {} with a save of the new job that has its optimizer, or {}",
                         option::kLike, option::kOptimizer(false)));
}

Checkpoint adapt_to_megatron(Checkpoint source, const WriteOptions& options) {
  const Translation translation = options.translation();
  const Checkpoint* job = job_in(options);
  const bool is_from_megatron = source.origin.format.framework == Framework::kMegatron;
  const bool joins_job = source.optimizer && !is_from_megatron;
  if (joins_job) {
    require_job_with_optimizer(source, job);
    mark_groups(source);
  }
  const NameScheme scheme = name_scheme_of(source.parameters);
  const bool has_own_names = is_from_megatron || scheme == NameScheme::kMegatronCore ||
                             scheme == NameScheme::kMegatronLegacy;
  const bool can_be_described =
      translation.like != nullptr ||
      (!is_from_megatron && (source.config || source.side_file("config.json")));
  if (!has_own_names || (can_be_described && !args_of(source).has("num_layers"))) {
    translate_for_megatron(source, translation);
  } else if (args_of(source).is_set(kFromRunConfigKey) && translation.like != nullptr &&
             translation.like->side_file("config.json")) {
    source.notes.add(message(
        "went by the run's own description of the model, and not by that of {}", option::kLike));
  } else if (translation.like != nullptr &&
             translation.like->origin.format.framework != Framework::kMegatron) {
    refuse_translation_options(source, {.like = translation.like});
  }
  if (joins_job) {
    join_job(*job, source);
  } else if (job != nullptr) {
    warn_of_unloaded_weights(*job, source);
  }
  return source;
}

}  // namespace

FormatDriver megatron_driver() {
  using namespace option;
  const Target rank_files{.format = kMegatronFormat,
                          .id = Format::kMegatron,
                          .holds = Target::Holds::kMastersWithOptimizer,
                          .options = {kDp, kTp, kPp, kVpp, kEp, kEtp, kStageLayers, kNames,
                                      kVocabMultiple, kVocabSize, kLike},
                          .like_optimizer = PartsToRead::Need::kIfClear,
                          .adapt = adapt_to_megatron,
                          .write = write_megatron_torch};
  Target dist = rank_files;
  dist.format = kMegatronDistFormat;
  dist.id = Format::kMegatronDist;
  dist.write = write_megatron_dist;
  Target bridge = rank_files;
  bridge.format = kMegatronBridgeFormat;
  bridge.id = Format::kMegatronBridge;
  bridge.write = write_megatron_bridge;
  return {detect_megatron, {rank_files, dist, bridge}};
}

}  // namespace reshard
