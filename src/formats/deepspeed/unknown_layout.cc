#include "formats/deepspeed/unknown_layout.h"

#include "base/text.h"
#include "state/unknown_keys.h"

namespace reshard::deepspeed {
namespace {

/// The key of a template that holds the file and the unknown key in it.
constexpr const char* kUnknownKeyTemplate = "unknown key";

bool is_known_file_key(std::string_view key) {
  return is_one_of(key, {"optimizer_state_dict", "ds_config", "ds_version", "param_shapes"});
}

bool is_known_inner_key(std::string_view key) { return is_one_of(key, {"state", "param_groups"}); }

}  // namespace

bool is_known_state_key(std::string_view key) {
  return is_one_of(
      key,
      {"loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad", "zero_stage", "ds_version",
       "base_optimizer_state", "base_optimizer_state_step", "single_partition_of_fp32_groups",
       "optimizer_state_dict", "fp32_flat_groups", "partition_count", "group_paddings",
       "param_alignment_paddings", "param_slice_mappings", "universal_checkpoint_info"});
}

void look_for_unknown_keys(const TorchFile& file, Checkpoint& rank) {
  const auto look_in = [&](Value mapping, bool (*is_known)(std::string_view)) {
    for (const auto& [key, value] : mapping.fields()) {
      const std::string name(key.is(Value::Kind::kString) ? key.text() : key.describe());
      if (is_known(name) || !could_describe_layout(value)) continue;
      const auto arena = std::make_shared<Arena>();
      rank.templates.try_emplace(
          kUnknownKeyTemplate, arena,
          arena->dict({{"file", arena->string(file.name())}, {"key", arena->string(name)}}));
    }
  };
  const Value saved = file.root().get("optimizer_state_dict");
  look_in(file.root(), is_known_file_key);
  look_in(saved, is_known_state_key);
  for (const char* inner : {"base_optimizer_state", "optimizer_state_dict"})
    look_in(saved.get(inner), is_known_inner_key);
}

std::optional<Error> unknown_key_in(const Checkpoint& rank) {
  const Settings found = template_of(rank, kUnknownKeyTemplate);
  if (!found.has("key")) return std::nullopt;
  return unknown_key_error(found.text("file"), found.text("key"))
      .with_hint(message("use a newer reshard; below stage 3, {} and {} do not need this file",
                         option::kPart("model"), option::kOptimizer(false)));
}

std::optional<Error> zenflow_in(const Settings& model_file) {
  if (!zero_config(model_file).has("zenflow")) return std::nullopt;
  return unsupported("{}: it uses ZenFlow, whose optimizer files cannot be read or written",
                     model_file.where())
      .with_hint(message("below stage 3, {}", hint_for(Cause::kUnreadableOptimizer)));
}

}  // namespace reshard::deepspeed
