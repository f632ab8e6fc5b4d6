#include "formats/deepspeed/fields.h"

#include "base/text.h"

namespace reshard::deepspeed {

Settings template_of(const Checkpoint& checkpoint, const std::string& key) {
  const auto found = checkpoint.templates.find(key);
  return {found == checkpoint.templates.end() ? Document() : found->second,
          checkpoint.origin.path.string()};
}

Settings model_file_of(const Checkpoint& checkpoint) {
  return template_of(checkpoint, kModelTemplate);
}

Settings universal_info_of(const Checkpoint& checkpoint) {
  return model_file_of(checkpoint).section("universal_checkpoint_info");
}

std::span<const Value> items_if_any(Value list) {
  return list.is_none() ? std::span<const Value>() : list.items();
}

bool is_pipeline(const Settings& model_file) {
  return model_file.has("mp_world_size") && !model_file.has("module");
}

bool is_layout_key(std::string_view key) {
  return is_one_of(
      key, {"module", "optimizer", "buffer_names", "param_shapes", "shared_params",
            "frozen_param_shapes", "frozen_param_fragments", "dp_world_size", "mp_world_size",
            "checkpoint_parallel_dimensions", "ds_config", "ds_version",
            "sparse_tensor_module_names", "num_experts", "universal_checkpoint_info"});
}

std::vector<std::vector<NamedShape>> flat_layout(const Settings& model_file) {
  std::vector<std::vector<NamedShape>> layout;
  for (const Value shapes : items_if_any(model_file.get("param_shapes"))) {
    std::vector<NamedShape>& flat = layout.emplace_back();
    for (const auto& [name, shape] : shapes.pairs()) {
      flat.push_back({std::string(name.text()), shape.dims()});
      checked_numel(flat.back().shape);
    }
  }
  return layout;
}

Settings zero_config(const Settings& model_file) {
  return model_file.section("ds_config").section("zero_optimization");
}

bool uses_mics(const Settings& model_file) {
  const Settings zero = zero_config(model_file);
  return zero.number("stage") == 3 && zero.number("mics_shard_size") > 0;
}

int64_t partition_ranks(const Settings& model_file) {
  return uses_mics(model_file) ? zero_config(model_file).required_count("mics_shard_size")
                               : model_file.count("dp_world_size").value_or(1);
}

DType training_dtype(const Settings& model_file) {
  return dtype_in_config(model_file.section("ds_config")).value_or(DType::kFloat32);
}

bool is_counter(std::string_view slot) {
  return is_one_of(slot, {"step", "mu_product", "eta", "mu"});
}

bool excludes_frozen(const Settings& model_file) {
  const std::optional<Value> fragments = model_file.document().root.find("frozen_param_fragments");
  return fragments && fragments->is_none() && zero_config(model_file).number("stage") >= 2;
}

std::optional<Numbered> moe_expert_in(std::string_view name) {
  constexpr std::string_view kList = "deepspeed_moe.experts.deepspeed_experts.";
  const size_t at = name.find(kList);
  if (at == std::string::npos) return std::nullopt;
  const size_t begin = at + kList.size();
  const size_t end = std::min(name.find('.', begin), name.size());
  const std::optional<int64_t> number = parse_count(name.substr(begin, end - begin));
  if (!number || *number > INT32_MAX) return std::nullopt;
  return Numbered{std::string(name.substr(0, begin)), *number, std::string(name.substr(end))};
}

int64_t expert_ranks_of(Value group) {
  const Settings settings({nullptr, group}, "");
  if (!settings.is_set("moe")) return 1;
  const auto size = match_numbered("ep_size_#", settings.text("name"));
  if (!size || size->front() < 1)
    throw Malformed("a group of experts is called '{}', not ep_size_N", settings.text("name"));
  return size->front();
}

int64_t rank_with_slice(const Settings& model_file, int64_t expert_rank, int64_t expert_ranks,
                        int64_t slice, int64_t slices) {
  return model_file.section("ds_config").is_set("use_data_before_expert_parallelism")
             ? (expert_rank * slices) + slice
             : (slice * expert_ranks) + expert_rank;
}

std::optional<int64_t> pipeline_layer_of(std::string_view name) {
  return parse_count(name.substr(0, name.find('.')));
}

std::optional<std::string> key_in_tied_module(std::string_view name) {
  constexpr std::string_view kTied = "tied_modules.";
  const size_t dot = name.find('.', kTied.size());
  if (!name.starts_with(kTied) || dot == std::string::npos) return std::nullopt;
  return std::string(name.substr(dot + 1));
}

}  // namespace reshard::deepspeed
