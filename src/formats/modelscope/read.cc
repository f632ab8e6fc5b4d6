#include <algorithm>

#include "base/text.h"
#include "formats/modelscope/driver.h"
#include "formats/modelscope/experts.h"
#include "models/megatron/names.h"
#include "models/rules/builtin.h"
#include "models/rules/joiner.h"

namespace reshard {
namespace {

/// The key of the state dict in a file. It is empty if the file is the state dict itself.
std::string_view weights_key_of(Value root) {
  for (const std::string_view key : {"module", "model"}) {
    if (root.get(key).is_mapping()) return key;
  }
  return "";
}

std::optional<int64_t> ranks_in_configuration(const Location& home) {
  if (!is_file(home / "configuration.json")) return std::nullopt;
  const Settings section = Settings::from_json(home / "configuration.json").section("megatron");
  const std::optional<int64_t> of_files = section.count("checkpoint_tensor_model_parallel_size");
  return of_files ? of_files : section.count("tensor_model_parallel_size");
}

/// The number of tensor ranks. The shapes of a known model are trusted over configuration.json,
/// which conversions leave stale.
int64_t count_ranks(TorchFile& first, int64_t files, const Location& home, const RulesFile& rules,
                    Checkpoint& checkpoint) {
  const std::vector<Parameter> share = modelscope_share(first);
  std::optional<int64_t> ranks = rules.tensor_ranks;
  if (!ranks) ranks = Settings(first.keep(first.root()), first.name()).count("mp_world_size");
  if (ranks) return *ranks;
  const int64_t by_shapes = tensor_ranks_of(share, files, std::nullopt, checkpoint);
  const bool is_in_doubt =
      checkpoint.origin.may_lack_ranks || name_scheme_of(share) == NameScheme::kUnknown;
  const std::optional<int64_t> configured =
      is_in_doubt ? ranks_in_configuration(home) : std::nullopt;
  if (configured) checkpoint.origin.may_lack_ranks = false;
  return configured.value_or(by_shapes);
}

void add_trainer_fields(const TorchFile& first, const ReadOptions& options,
                        Checkpoint& checkpoint) {
  const std::string_view weights_key = weights_key_of(first.root());
  if (weights_key.empty()) return;
  checkpoint.origin.weights_key = {{std::string(weights_key)}};
  const bool has_optimizer = !first.root().get("optimizer").is_none();
  checkpoint.extras = first.entries_except([&](std::string_view key) {
    return key == weights_key || (has_optimizer && key == "optimizer");
  });
  if (has_optimizer && should_read_masters_at(checkpoint, options.parts, first.path())) {
    throw unsupported("{}: its optimizer's state has no names, and cannot be placed", first.name())
        .with_cause(Cause::kUnreadableOptimizer);
  }
}

void add_experts(const std::vector<Location>& files, int64_t rank, int64_t ranks, Joiner& joiner,
                 std::vector<Location>& read) {
  for (const Location& path : files) {
    TorchFile file(path);
    const std::string own = formatted(".deepspeed_experts.{}.", split(path.filename(), '_').at(3));
    for (Parameter& share : modelscope_share(file)) {
      if (!contains(share.name, own))
        throw damaged("{}: '{}' is not of this file's expert", path, share.name);
      joiner.add(std::move(share), rank, ranks, file.name());
    }
    read.push_back(path);
  }
}

bool is_configured_to_cut_experts(const Location& home) {
  return is_file(home / "config.json") &&
         Settings::from_json(home / "config.json").is_set(kCutExpertsKey);
}

}  // namespace

std::string modelscope_file_name(int64_t rank) {
  return formatted("mp_rank_{:02}_model_states.pt", rank);
}

std::string moe_file_name(int64_t rank) { return formatted("mp_rank_{:02}/model_rng.pt", rank); }

std::optional<int64_t> modelscope_rank_of(std::string_view file_name) {
  std::optional<Dims> numbers = match_numbered("mp_rank_#_model_states.pt", file_name);
  if (!numbers) numbers = match_numbered("mp_rank_#/model_rng.pt", file_name);
  return numbers && numbers->front() <= UINT16_MAX ? std::optional(numbers->front()) : std::nullopt;
}

std::vector<std::string> modelscope_rank_files(const Folder& folder) {
  std::vector<std::string> names = folder.names;
  const bool has_folders = std::ranges::any_of(names, is_expert_file) && folder.has("mp_rank_00");
  for (std::string& name : names) name += has_folders ? "/model_rng.pt" : "";
  std::erase_if(names, [](const std::string& name) { return !modelscope_rank_of(name); });
  return names;
}

void set_expert_rules(Checkpoint& checkpoint, bool are_cut) {
  std::erase_if(checkpoint.rules,
                [](const Rule& rule) { return rule.patterns == expert_rules(false)[0].patterns; });
  append(checkpoint.rules, expert_rules(are_cut));
}

std::vector<Parameter> modelscope_share(TorchFile& file) {
  return reading(file.name(), [&] {
    const std::string_view key = weights_key_of(file.root());
    std::vector<Parameter> share;
    for (auto& [name, tensor] : file.tensors_in(key.empty() ? file.root() : file.root().at(key)))
      share.push_back({.name = std::move(name), .weight = tensor});
    return share;
  });
}

Checkpoint read_modelscope(const Location& folder, const std::vector<std::string>& names,
                           const Location& home, const ReadOptions& options) {
  Checkpoint checkpoint{.rules = options.rules.rules, .origin = {.path = folder}};
  if (names.empty())
    throw not_found("{}: it has the experts of a GPT-MoE, but no {}", folder, moe_file_name(0));
  const Folder listed = Folder::list(folder);
  TorchFile first(folder / names[0]);
  const int64_t files = modelscope_rank_of(names.back()).value_or(0) + 1;
  const int64_t ranks = count_ranks(first, files, home, options.rules, checkpoint);
  checkpoint.origin.ranks = ranks;
  checkpoint.origin.degrees = {.tp = ranks};
  checkpoint.origin.files = tensor_rank_files(
      folder, ranks, files, contains(names[0], "/") ? moe_file_name : modelscope_file_name);
  const bool has_experts = std::ranges::any_of(listed.names, is_expert_file);
  if (ranks == 1 && !has_experts) checkpoint.origin.tree_file = first.path();
  add_trainer_fields(first, options, checkpoint);
  Joiner joiner;
  std::vector<Location> of_experts;
  Prefetcher<TorchFile> opened = open_torch_files(folder.context(), checkpoint.origin.files);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    TorchFile file = opened.next();
    for (const std::string_view key : {"iteration", "global_steps"}) {
      if (file.root().find(key) && first.root().find(key)) require_same_number({key}, file, first);
    }
    const std::vector<Parameter> dense = modelscope_share(file);
    for (const Parameter& share : dense) joiner.add(share, rank, ranks, file.name());
    if (has_name_with(dense, kRouterPart) ? !has_name_with(dense, ".deepspeed_experts.")
                                          : has_experts)
      add_experts(expert_files(listed, rank, dense), rank, ranks, joiner, of_experts);
  }
  append(checkpoint.origin.files, std::move(of_experts));
  if (const std::vector<Parameter> share = joiner.samples(); has_name_with(share, kRouterPart))
    set_expert_rules(checkpoint,
                     has_cut_experts(share, ranks).value_or(is_configured_to_cut_experts(home)));
  joiner.join_into(checkpoint,
                   reading(first.name(), [&] { return rules_for(checkpoint, joiner.samples()); }));
  return checkpoint;
}

}  // namespace reshard
