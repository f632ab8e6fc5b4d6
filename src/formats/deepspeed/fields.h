// What a DeepSpeed model file says beside its weights, and what its names mean.
#pragma once

#include "core/checkpoint.h"
#include "models/megatron/names.h"
#include "state/settings.h"

namespace reshard::deepspeed {

/// Keys of a Checkpoint's templates: a model file, and an optimizer file's optimizer_state_dict.
/// A pipeline's layers are there under the names of their files.
inline constexpr const char* kModelTemplate = "model";
inline constexpr const char* kOptimizerTemplate = "optimizer";

/// Empty if the checkpoint has none.
Settings template_of(const Checkpoint& checkpoint, const std::string& key);

/// Whether the model file is a pipeline's, whose weights lie in layer files.
bool is_pipeline(const Settings& model_file);
/// Whether a key of the model file describes the layout, and is no state of the run.
bool is_layout_key(std::string_view key);

struct NamedShape {
  std::string name;
  Dims shape;
};

/// From param_shapes: the parameters in each flat tensor, in their order there.
std::vector<std::vector<NamedShape>> flat_layout(const Settings& model_file);

/// The section zero_optimization of its ds_config.
Settings zero_config(const Settings& model_file);

/// Whether the run used MiCS, which shares the state out within small groups of ranks.
bool uses_mics(const Settings& model_file);
/// How many ranks have a partition of their own. With MiCS only the first group saves.
int64_t partition_ranks(const Settings& model_file);

/// The type that ds_config has the model run in.
DType training_dtype(const Settings& model_file);

/// The number of an expert of DeepSpeed's MoE layer. Its prefix is the same within one layer.
std::optional<Numbered> moe_expert_in(std::string_view name);

/// The number of ranks over which a group's experts are spread; 1 for any other group.
int64_t expert_ranks_of(Value group);

/// The data-parallel rank that has slice `slice` of `slices` of the experts of `expert_rank`.
int64_t rank_with_slice(const Settings& model_file, int64_t expert_rank, int64_t expert_ranks,
                        int64_t slice, int64_t slices);

/// In a pipeline a name starts with the number of its layer, unless that is tied.
std::optional<int64_t> pipeline_layer_of(std::string_view name);

/// The rest of "tied_modules.<tie>.<key>".
std::optional<std::string> key_in_tied_module(std::string_view name);

/// Whether an optimizer keeps this slot once for a whole flat tensor.
bool is_counter(std::string_view slot);

/// Whether the model file was saved with exclude_frozen_parameters.
bool excludes_frozen(const Settings& model_file);

}  // namespace reshard::deepspeed
