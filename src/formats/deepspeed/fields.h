// What a DeepSpeed config and a model file say beside the weights, and what DeepSpeed's names mean.
#pragma once

#include "models/megatron/names.h"
#include "state/settings.h"

namespace reshard::deepspeed {

/// The keys in Checkpoint::templates of a model file and of an optimizer file's
/// optimizer_state_dict. A pipeline's layers are kept under the names of their files.
inline constexpr const char* kModelTemplate = "model";
inline constexpr const char* kOptimizerTemplate = "optimizer";

/// The fields of the template under `key`. They are empty if the checkpoint has no such template.
Settings template_of(const Checkpoint& checkpoint, const std::string& key);
/// The fields of the model file that a checkpoint was read from. They are empty for other formats.
Settings model_file_of(const Checkpoint& checkpoint);
/// The section of that file which tells how tensor parallelism cut each parameter.
Settings universal_info_of(const Checkpoint& checkpoint);

/// The items of a list, or none if the value is None.
std::span<const Value> items_if_any(Value list);

/// Whether the model file is a pipeline's, whose weights lie in layer files.
bool is_pipeline(const Settings& model_file);
/// Whether a key of the model file describes the layout, and is no state of the run.
bool is_layout_key(std::string_view key);

struct NamedShape {
  std::string name;
  Dims shape;
};

/// Reads param_shapes, which lists the parameters of each flat tensor in their order.
std::vector<std::vector<NamedShape>> flat_layout(const Settings& model_file);

/// The zero_optimization section of the file's ds_config.
Settings zero_config(const Settings& model_file);

/// Whether the run used MiCS, which shares the state out within small groups of ranks.
bool uses_mics(const Settings& model_file);
/// How many ranks have a partition of their own. With MiCS only the first group saves.
int64_t partition_ranks(const Settings& model_file);

/// The dtype that the model runs in, according to ds_config.
DType training_dtype(const Settings& model_file);

/// Splits the name of a parameter in DeepSpeed's MoE layer around its expert's number. All experts
/// of one layer have the same prefix.
std::optional<Numbered> moe_expert_in(std::string_view name);

/// The expert-parallel degree of an optimizer group, which is 1 if it has no experts.
int64_t expert_ranks_of(Value group);

/// The data-parallel rank that holds one of the `slices` slices of an expert rank's flat tensor.
int64_t rank_with_slice(const Settings& model_file, int64_t expert_rank, int64_t expert_ranks,
                        int64_t slice, int64_t slices);

/// The layer number with which a pipeline's names start. The name of a tied module has none.
std::optional<int64_t> pipeline_layer_of(std::string_view name);

/// The <key> of a name of the form "tied_modules.<tie>.<key>".
std::optional<std::string> key_in_tied_module(std::string_view name);

/// Whether an optimizer keeps this slot once for a whole flat tensor.
bool is_counter(std::string_view slot);

/// Whether the model file was saved with exclude_frozen_parameters.
bool excludes_frozen(const Settings& model_file);

/// Reads a DeepSpeed config. Values that are "auto" become None, since the Trainer fills them in
/// only when the job starts.
Settings read_config(const Location& path);

/// The 16-bit dtype that the config enables, or else float32. It is unset for "auto".
std::optional<DType> dtype_in_config(const Settings& config);

/// Whether zero_optimization names a device under `key`, such as "offload_param".
bool offloads(const Settings& zero, std::string_view key);

/// Whether the engine uses BF16_Optimizer for ZeRO stage 1, and so saves other fields.
bool picks_bf16_optimizer(const Settings& config);

}  // namespace reshard::deepspeed
