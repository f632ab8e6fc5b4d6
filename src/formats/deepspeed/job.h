// The job that is to resume. Its loader takes no layout from the files: it builds its own from its
// model and its config, and copies by position, so a writer must foresee that layout.
#pragma once

#include <unordered_set>

#include "formats/deepspeed/fields.h"
#include "formats/driver.h"

namespace reshard::deepspeed {

/// The settings of that job which decide the layout of the files.
struct ResumingJob {
  int64_t data_ranks = 1;
  int64_t tensor_ranks = 1;
  /// The number of pipeline stages.
  int64_t stages = 1;
  int64_t zero_stage = 2;
  /// BF16_Optimizer partitions as stage 1 does, but saves other fields.
  bool has_bf16_optimizer = false;
  int64_t sub_group_size = 0;
  bool is_round_robin = false;
  bool aligns_parameters = false;
  /// Whether the files list the alignment gaps after the parameters, as release 0.20 does even if
  /// all are 0. Both 0.19 and 0.20 load files without that list.
  bool lists_gaps = false;
  /// The parameters that stay in float32, and so have sub-groups of their own.
  std::unordered_set<std::string> float32_parameters;
  /// Whether each model-parallel rank is written as the source saved it.
  bool keeps_model_ranks = false;
  DType dtype = DType::kFloat32;
  /// The job's ds_config and ds_version, as a model file has them.
  Settings fields{{}, ""};

  bool is_stage3() const { return zero_stage == 3; }

  /// Takes each setting from the options, or else from a DeepSpeed --like, or else from the source.
  static ResumingJob of(const Checkpoint& source, const WriteOptions& options);
};

/// Whether --like names a DeepSpeed checkpoint.
bool follows_like(const WriteOptions& options);

/// The model file that describes the job: that of --like, or else the source's. If the user has
/// named the job's config, that replaces its ds_config.
Settings model_file_of_job(const Checkpoint& source, const WriteOptions& options);

/// Adds the casts that give the weights the types that they have in the job.
void add_casts_for_job(Selection& selection, const Checkpoint& source, const WriteOptions& options);

}  // namespace reshard::deepspeed
