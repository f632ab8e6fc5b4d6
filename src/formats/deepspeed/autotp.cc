#include "formats/deepspeed/autotp.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

constexpr const char* kUnsupportedKey = "autotp_unsupported_parameter_patterns";

const std::string& optimizer_name_of(const Parameter& parameter) {
  return parameter.optimizer_name.empty() ? parameter.name : parameter.optimizer_name;
}

Value maps_in(const Settings& info) {
  const Settings saved = info.section("affine_map");
  if (info.has("affine_map") && saved.number("version") != 1) {
    throw unsupported("{}: its affine_map is not of version 1, the only one that can be read",
                      info.where());
  }
  return saved.get("params");
}

/// CodeGen's rows are four groups, each with its queries, values and keys. AutoTP cuts each of
/// these twelve into a block for every rank. It lists the blocks by group, by position and by kind,
/// and gives each rank an equal run of that list.
std::optional<AffineMap> codegen_map(const Dims& shape, int64_t ranks) {
  constexpr int64_t kGroups = 4;
  constexpr int64_t kKinds = 3;
  if (shape.size() != 2 || shape[1] == 0 || shape[0] != checked_multiply(kKinds, shape[1]) ||
      shape[1] % (kGroups * ranks) != 0)
    return std::nullopt;
  const int64_t rows = shape[1] / (kGroups * ranks);
  std::vector<AffineMap::Shard> shards(ranks, {{shape[0] / ranks, shape[1]}});
  for (int64_t entry = 0; entry < kGroups * ranks; ++entry) {
    std::vector<AffineMap::Block>& blocks = shards[entry / kGroups].blocks;
    for (int64_t kind = 0; kind < kKinds; ++kind) {
      const int64_t block = (((entry / ranks * kKinds) + kind) * ranks) + (entry % ranks);
      blocks.push_back({{{block * rows, 0}, {rows, shape[1]}}, {std::ssize(blocks) * rows, 0}});
    }
  }
  return AffineMap(shape, std::move(shards));
}

Error hidden_layout(const std::string& file, const std::string& name) {
  return ambiguous(
             "{}: AutoTP may have reordered '{}' as a fused weight, and there is no affine_map "
             "for it",
             file, name)
      .with_hint(message("pass {} with a file that has its \"axis\" and \"sections\", or load it "
                         "with DeepSpeed 0.20 and save it again",
                         option::kRules));
}

/// The ranks' step counters must be equal, like any other copies.
void compare_scalars(Parameter& whole, std::span<const Parameter> shares,
                     std::span<const std::string> files) {
  for (auto& [slot, tensor] : whole.slots) {
    if (tensor.rank() > 0) continue;
    std::vector<Replica> copies;
    for (size_t rank = 1; rank < shares.size(); ++rank) {
      const std::optional<Tensor> copy = find_slot(shares[rank], slot);
      if (!copy || !copy->has_type_of(tensor)) throw Malformed("its {} differs by rank", slot);
      copies.push_back({tensor, *copy, files[0], files[rank]});
    }
    tensor = tensor.with_replicas(std::move(copies));
  }
}

}  // namespace

AutoTp::AutoTp(const Checkpoint& checkpoint, std::span<const Parameter> parameters)
    : info_(universal_info_of(checkpoint)),
      maps_(maps_in(info_)),
      mapped_(maps_),
      unsupported_(info_.get(kUnsupportedKey)),
      replicated_(info_.get("tp_replicated_parameter_patterns")) {
  const Settings config = model_file_of(checkpoint).section("ds_config").section("tensor_parallel");
  is_used_ = config.is_set("autotp_size") || replicated_.are_plain_names() || !maps_.is_none();
  if (!is_used_) return;
  // If its config gives a layout, AutoTP reorders only what the config says, and records that.
  is_complete_ = info_.has(kUnsupportedKey) ||
                 (info_.has("parameter_with_sub_params") &&
                  (config.is_set("partition_config") || config.is_set("preset_model")));
  for (const Parameter& parameter : parameters) {
    const std::string& name = parameter.name;
    // GPT-NeoX, Bloom and Falcon keep each head's query, key and value together.
    has_plain_qkv_ = has_plain_qkv_ || contains(name, "gpt_neox.layers.") ||
                     matches_glob("*h.[0-9]*.self_attention.query_key_value.*", name);
    is_codegen_ = is_codegen_ || contains(name, ".mlp.fc_in.");
    is_yuan_ = is_yuan_ || contains(name, ".lf_gate.");
    if (parameter.weight && info_.has(kUnsupportedKey))
      first_names_.emplace(parameter.weight->identity(), optimizer_name_of(parameter));
  }
}

std::string AutoTp::listed_name(const Parameter& parameter) const {
  const auto first = first_names_.find(parameter.weight ? parameter.weight->identity() : nullptr);
  const bool is_own = first == first_names_.end() || mapped_.match(optimizer_name_of(parameter));
  return is_own ? optimizer_name_of(parameter) : first->second;
}

std::optional<AffineMap> AutoTp::recorded_map(const Parameter& parameter) const {
  const std::optional<size_t> position = mapped_.find(listed_name(parameter));
  if (!position) return std::nullopt;
  return reading(
      formatted("{}: the affine_map of '{}'", info_.where(), optimizer_name_of(parameter)),
      [&] { return AffineMap::parse(maps_.pairs()[*position].value); });
}

bool AutoTp::may_be_fused(const std::string& name) const {
  const auto has = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(words, [&](std::string_view word) { return contains(name, word); });
  };
  return has({"qkv_proj", "attn.Wqkv", "self_attn.W_pack", "c_attn", "gate_up_proj"}) ||
         (!has_plain_qkv_ && has({"query_key_value", "dense_h_to_4h"})) ||
         (is_yuan_ && has({"v_proj", "o_proj"}));
}

bool AutoTp::hides_layout(const Parameter& parameter) const {
  const std::string name = listed_name(parameter);
  if (!is_used_ || parameter.kind == Parameter::Kind::kBuffer || mapped_.match(name)) return false;
  return unsupported_.match(name) ||
         (!is_complete_ && may_be_fused(name) && !replicated_.match(name));
}

std::optional<AffineMap> AutoTp::map_for(const Parameter& parameter, const Dims& whole_shape,
                                         int64_t ranks) const {
  if (is_codegen_ && parameter.name.ends_with(".attn.qkv_proj.weight") && hides_layout(parameter))
    return codegen_map(whole_shape, ranks);
  return recorded_map(parameter);
}

Value AutoTp::info_without_maps(std::span<const Parameter> parameters, std::span<const Rule> rules,
                                Arena& arena) const {
  const Value saved = arena.retain(info_.document());
  if (maps_.is_none()) return saved;
  const Value marked = arena.without(saved.get(kUnsupportedKey), "");
  for (const Parameter& parameter : parameters) {
    const std::optional<size_t> position = mapped_.find(optimizer_name_of(parameter));
    if (position && find_rule(rules, parameter.name) == nullptr) {
      arena.insert(marked, maps_.pairs()[*position].key,
                   arena.string("its affine_map was for another tensor-parallel degree"));
    }
  }
  return arena.with(arena.without(arena.without(saved, "affine_map"), "sub_param_shard_widths"),
                    kUnsupportedKey, marked);
}

std::unordered_map<std::string, Parameter> join_autotp_ranks(std::span<const Checkpoint> ranks,
                                                             std::span<const Rule> rules) {
  const AutoTp autotp(ranks[0]);
  if (!autotp.is_used()) return {};
  std::vector<std::string> files;
  std::map<std::string, std::vector<Parameter>> by_name;
  for (const Checkpoint& rank : ranks) {
    files.push_back(rank.origin.path.string());
    for (const Parameter& share : rank.parameters) {
      if (share.weight) by_name[share.name].push_back(share);
    }
  }

  std::unordered_map<std::string, Parameter> wholes;
  // The names of a tied weight go on sharing their tensors.
  std::map<const void*, Tensor> joined;
  for (const auto& entry : by_name) {
    const std::string& name = entry.first;
    const std::vector<Parameter>& shares = entry.second;
    if (find_rule(rules, name) != nullptr) continue;
    Dims stacked = shape_of(shares[0]);
    if (!stacked.empty()) stacked[0] = checked_multiply(stacked[0], std::ssize(ranks));
    const std::optional<AffineMap> map = autotp.map_for(shares[0], stacked, std::ssize(ranks));
    if (!map && !autotp.hides_layout(shares[0])) continue;
    const auto join = [&](std::span<const Tensor> parts) {
      const Tensor whole =
          map ? map->join(parts, files)
              : Tensor::unreadable(parts[0].dtype(), stacked, hidden_layout(files[0], name));
      return joined.emplace(parts[0].identity(), whole).first->second;
    };
    reading(formatted("{}: '{}'", files[0], name),
            [&] { compare_scalars(wholes[name] = combined(shares, join), shares, files); });
  }
  return wholes;
}

}  // namespace reshard::deepspeed
