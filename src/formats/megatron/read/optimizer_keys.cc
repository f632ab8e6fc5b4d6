#include "formats/megatron/read/optimizer_keys.h"

#include "base/text.h"
#include "formats/megatron/optimizer.h"
#include "formats/megatron/read/read.h"
#include "state/unknown_keys.h"

namespace reshard {

void UnknownKeys::look_in_optimizer(Value saved, const std::string& file) {
  for (const ChainLink& link : links_in(saved)) {
    look_in(link.saved,
            {"optimizer", "state", "param_groups", "grad_scaler", "fp32_from_fp16_params",
             "fp32_from_fp16", "param_state", "param_state_sharding_type"},
            file);
    look_in(link.saved.get("optimizer"), {"state", "param_groups"}, file);
    look_in_groups(link.inner(), file);
  }
}

void UnknownKeys::look_in_buffers(Value saved, const std::string& file) {
  for (const ChainLink& link : links_in(saved)) {
    look_in(link.saved, {"buckets_coalesced", "per_bucket_numel", "per_bucket_numel_unpadded"},
            file);
    for (const auto& [number, by_dtype] : link.saved.fields()) {
      if (!number.is(Value::Kind::kInteger)) continue;
      for (const auto& [dtype, flats] : by_dtype.fields())
        look_in(flats, {"param", "exp_avg", "exp_avg_sq", "numel_unpadded"}, file);
    }
  }
}

void UnknownKeys::look_in_metadata(Value saved, const std::string& file) {
  look_in(saved,
          {"distrib_optim_sharding_type", "distrib_optim_fully_reshardable_mem_efficient",
           "chained_optim_avoid_prefix", "singleton_local_shards"},
          file);
  const Value type = saved.get("distrib_optim_sharding_type");
  if (type.is(Value::Kind::kString) &&
      !is_one_of(type.text(), {"dp_reshardable", "fully_reshardable", "fully_sharded_model_space"}))
    add(formatted("distrib_optim_sharding_type = {}", type.text()), /*could_be_layout=*/true, file);
}

void UnknownKeys::look_at_item(const std::string& key, const Leaf& item, const std::string& file) {
  // A key goes on after dp_group_idx_<rank>. with a name, and then with /shard_0_1 or more names.
  const size_t start = key.find('.', key.find("dp_group_idx_")) + 1;
  const std::string name = key.substr(start, key.find_first_of("./", start) - start);
  if (name == "optimizer") {
    const Document inner = item_of(item);
    look_in(inner.root, {"param_groups"}, file);
    look_in_groups(inner.root, file);
  } else if (!name.starts_with("gbuf_idx_") &&
             !is_one_of(name, {"grad_scaler", "per_bucket_numel", "per_bucket_numel_unpadded"})) {
    add(name, item.tensor() != nullptr || could_describe_layout(item_of(item).root), file);
  }
}

void UnknownKeys::place_state(const std::function<void()>& place) const {
  try {
    place();
  } catch (const std::exception&) {
    if (refusal_) throw Error(*refusal_);
    throw;
  }
}

void UnknownKeys::apply_to(Checkpoint& checkpoint) const {
  if (refusal_) {
    for (Parameter& parameter : checkpoint.parameters) make_state_unreadable(parameter, *refusal_);
  } else if (!harmless_.empty()) {
    checkpoint.notes.add("left out unknown keys of the optimizer",
                         std::vector(harmless_.begin(), harmless_.end()));
  }
}

void UnknownKeys::look_in(Value mapping, std::initializer_list<std::string_view> known,
                          const std::string& file) {
  for (const auto& [key, value] : mapping.fields()) {
    if (key.is(Value::Kind::kString) && !is_one_of(key.text(), known))
      add(key.text(), could_describe_layout(value), file);
  }
}

void UnknownKeys::look_in_groups(Value inner, const std::string& file) {
  if (!inner.get("param_groups").is_sequence()) return;
  for (const Value group : inner.at("param_groups").items()) {
    for (const auto& [key, value] : group.fields()) {
      const bool is_collection = value.is_sequence() || value.is_mapping();
      if (is_collection && could_describe_layout(value) && key.is(Value::Kind::kString) &&
          !is_one_of(key.text(), {"params", "betas"}))
        add(key.text(), /*could_be_layout=*/true, file);
    }
  }
}

void UnknownKeys::add(std::string_view key, bool could_be_layout, const std::string& file) {
  if (!could_be_layout) {
    harmless_.emplace(key);
  } else if (!refusal_) {
    refusal_ = unknown_key_error(file, key).with_cause(Cause::kUnreadableOptimizer);
  }
}

}  // namespace reshard
