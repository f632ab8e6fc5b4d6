#include "containers/weight_files.h"

#include <algorithm>
#include <unordered_map>

#include "containers/json.h"
#include "containers/shard_names.h"
#include "containers/torch/save.h"
#include "storage/files.h"

namespace reshard {
namespace {

/// Fills shards in order. In torch.save files a tied name joins its tensor's shard, at no cost.
Shards fill_shards(const std::vector<NamedTensor>& tensors, WeightsFormat format,
                   int64_t max_bytes) {
  Shards shards{.contents = {{}}, .numel = 0};
  std::unordered_map<const void*, size_t> shard_of;
  int64_t filled = 0;
  for (const NamedTensor& named : tensors) {
    const auto first_use = shard_of.find(named.tensor.identity());
    if (first_use != shard_of.end() && format == WeightsFormat::kTorch) {
      shards.contents[first_use->second].push_back(named);
      continue;
    }
    if (first_use == shard_of.end())
      shards.numel = checked_add(*shards.numel, named.tensor.numel());
    const int64_t size = named.tensor.size_bytes();
    if (filled > 0 && size > max_bytes - filled) {
      shards.contents.emplace_back();
      filled = 0;
    }
    shards.contents.back().push_back(named);
    shard_of.emplace(named.tensor.identity(), shards.contents.size() - 1);
    shards.size_bytes = checked_add(shards.size_bytes, size);
    filled += size;
  }
  return shards;
}

std::string index_text(const Shards& shards, const std::map<std::string, std::string>& files) {
  Arena arena;
  const Value weight_map = arena.dict();
  for (const auto& [name, file] : files) arena.insert(weight_map, name, arena.string(file));
  const Value metadata = arena.dict();
  if (shards.numel) arena.insert(metadata, "total_parameters", arena.integer(*shards.numel));
  arena.insert(metadata, "total_size", arena.integer(shards.size_bytes));
  return to_json(arena.dict({{"metadata", metadata}, {"weight_map", weight_map}}),
                 JsonStyle::kIndented);
}

}  // namespace

Plan plan_weight_files(const std::vector<NamedTensor>& tensors, WeightsFormat format,
                       const std::string& whole_name, int64_t max_shard_bytes,
                       const SafetensorsMetadata& metadata) {
  return plan_shards(fill_shards(tensors, format, max_shard_bytes), format, whole_name, metadata);
}

Plan plan_shards(Shards shards, WeightsFormat format, const std::string& whole_name,
                 const SafetensorsMetadata& metadata) {
  const auto file_of = [&](std::string file_name, std::vector<NamedTensor> contents) {
    Layout layout = format == WeightsFormat::kTorch
                        ? lay_out_torch_save(contents)
                        : lay_out_safetensors(std::move(contents), metadata);
    Output file = Output::of(std::move(file_name), std::move(layout));
    file.holds_weights = true;
    return file;
  };
  if (shards.contents.size() == 1) return {{file_of(whole_name, std::move(shards.contents[0]))}};

  Plan plan;
  std::map<std::string, std::string> files;
  ShardName name{whole_name, 0, std::ssize(shards.contents)};
  for (std::vector<NamedTensor>& shard : shards.contents) {
    ++name.number;
    for (const NamedTensor& named : shard) files.emplace(named.name, name.text());
    plan.outputs.push_back(file_of(name.text(), std::move(shard)));
  }
  plan.outputs.push_back(
      Output::of_text(whole_name + std::string(kIndexSuffix), index_text(shards, files)));
  return plan;
}

std::vector<std::string> weight_files_in(const Location& folder, std::string_view whole_name) {
  if (!is_folder(folder)) return {};
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return name != whole_name && whole_name_of(name) != whole_name;
  });
  std::ranges::stable_partition(names,
                                [](const std::string& name) { return !ShardName::parse(name); });
  return names;
}

}  // namespace reshard
