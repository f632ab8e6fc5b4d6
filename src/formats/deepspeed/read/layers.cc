#include <algorithm>
#include <map>
#include <set>

#include "formats/deepspeed/read/read.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard::deepspeed {
namespace {

/// The layer files that must exist. A layer that is a plain function has no file, so a gap in the
/// numbers proves nothing, and only param_shapes can show that a file is lost.
std::vector<LayerName> layers_of(const TagFolder& tag, int64_t tensor_ranks,
                                 std::span<const Checkpoint> ranks) {
  std::set<int64_t> numbers;
  bool has_tensor_axis = tensor_ranks > 1;
  for (const LayerName& layer : tag.layers()) {
    numbers.insert(layer.layer);
    has_tensor_axis = has_tensor_axis || layer.tensor_rank;
    if (layer.tensor_rank >= tensor_ranks) {
      throw damaged("{}: the checkpoint has only {} tensor-parallel ranks",
                    (tag.path() / layer.file()), tensor_ranks)
          .with_cause(Cause::kMixedSaves);
    }
  }
  for (const Checkpoint& rank : ranks) {
    for (const Parameter& parameter : rank.parameters) {
      if (const auto layer = pipeline_layer_of(parameter.optimizer_name)) numbers.insert(*layer);
    }
  }
  if (numbers.empty())
    throw not_found("{}: it is a pipeline's, and its layer_NN files are missing", tag.path());
  std::vector<LayerName> layers;
  for (const int64_t number : numbers) {
    for (int64_t rank = 0; rank < tensor_ranks; ++rank)
      layers.push_back({number, has_tensor_axis ? std::optional(rank) : std::nullopt});
  }
  return layers;
}

/// Throws if the layer file of a tied module is lost. param_shapes gives such a module no layer
/// number. But a stage that lists it needs a layer with its key before the next stage's layers.
void require_tied_layers(const TagFolder& tag, int64_t tensor_ranks,
                         std::span<const Checkpoint> ranks) {
  std::map<std::string, int64_t> first_layers;
  for (const Parameter& one : ranks[0].parameters) {
    if (one.weight && one.optimizer_name.empty())
      first_layers.emplace(one.name.substr(one.name.find('.') + 1),
                           pipeline_layer_of(one.name).value_or(0));
  }
  int64_t next_stage_start = INT64_MAX;
  for (int64_t rank = std::ssize(ranks) - tensor_ranks; rank >= 0; rank -= tensor_ranks) {
    int64_t start = next_stage_start;
    for (const Parameter& one : ranks[rank].parameters) {
      start = std::min(start, pipeline_layer_of(one.optimizer_name).value_or(start));
      const std::optional<std::string> key = key_in_tied_module(one.optimizer_name);
      if (!key || (first_layers.contains(*key) && first_layers.at(*key) < next_stage_start))
        continue;
      throw not_found("{}: param_shapes names '{}', but the layer file that holds it is missing",
                      tag.path(), one.optimizer_name);
    }
    next_stage_start = start;
  }
}

/// Throws if the uses of a tied module differ. TiedLayerSpec keeps only the attributes that it is
/// given equal, so each stage may train its own copy of the others.
void require_whole_ties(const Checkpoint& checkpoint) {
  std::map<const void*, std::string> modules;
  std::set<std::string> tied_names;
  for (const Parameter& one : checkpoint.parameters) {
    const std::optional<std::string> key = key_in_tied_module(one.optimizer_name);
    if (!key || !one.master) continue;
    modules[one.master->identity()] =
        one.optimizer_name.substr(0, one.optimizer_name.size() - key->size());
    tied_names.insert(one.optimizer_name);
  }
  std::map<std::optional<int64_t>, std::string> modules_by_layer;
  for (const Parameter& one : checkpoint.parameters) {
    if (one.weight && one.master && modules.contains(one.master->identity()))
      modules_by_layer[pipeline_layer_of(one.name)] = modules.at(one.master->identity());
  }
  for (const Parameter& one : checkpoint.parameters) {
    const auto module = modules_by_layer.find(pipeline_layer_of(one.name));
    if (one.master || module == modules_by_layer.end() ||
        !tied_names.contains(module->second + one.name.substr(one.name.find('.') + 1)))
      continue;
    throw unsupported(
        "{}: '{}' is part of a tied module, but differs from its other uses, so no one state fits "
        "all",
        checkpoint.origin.path, one.name)
        .with_hint(message("change only {}, or pass {} or {}", option::kDp, option::kPart("model"),
                           option::kOptimizer(false)));
  }
}

}  // namespace

void add_layer_weights(const TagFolder& tag, int64_t tensor_ranks, std::span<Checkpoint> ranks) {
  const std::vector<LayerName> layers = layers_of(tag, tensor_ranks, ranks);
  auto files = mapped(layers, [&](const LayerName& layer) { return tag.path() / layer.file(); });
  require_files(files, tag.path().string());

  std::map<std::pair<int64_t, std::string>, std::pair<Checkpoint*, size_t>> trainable;
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::vector<Parameter>& parameters = ranks[rank].parameters;
    for (size_t i = 0; i < parameters.size(); ++i)
      trainable[{rank % tensor_ranks, parameters[i].optimizer_name}] = {&ranks[rank], i};
  }
  Prefetcher<TorchFile> opened = open_torch_files(tag.path().context(), files);
  for (const LayerName& layer : layers) {
    const int64_t tensor_rank = layer.tensor_rank.value_or(0);
    Checkpoint& first_stage = ranks[tensor_rank];
    TorchFile file = opened.next();
    first_stage.origin.files.push_back(file.path());
    first_stage.templates[layer.file()] = file.keep(file.root());
    for (auto& [key, tensor] : reading(file.name(), [&] { return file.tensors_in(file.root()); })) {
      const std::string name = formatted("{}.{}", layer.layer, key);
      const auto known = trainable.extract({tensor_rank, name});
      Parameter& parameter = known ? known.mapped().first->parameters[known.mapped().second]
                                   : first_stage.parameters.emplace_back();
      parameter.name = name;
      parameter.weight = std::move(tensor);
    }
  }
  for (const auto& [place, holder] : trainable) {
    if (!pipeline_layer_of(place.second) || holder.first->parameters[holder.second].weight)
      continue;
    throw damaged("{}: param_shapes names '{}', but its layer's file lacks it", tag.path(),
                  place.second)
        .with_cause(Cause::kMixedSaves);
  }
  require_tied_layers(tag, tensor_ranks, ranks);
}

void match_tied_layers(Checkpoint& checkpoint) {
  std::vector<Parameter>& parameters = checkpoint.parameters;
  for (Parameter& tied : parameters) {
    const std::optional<std::string> key = key_in_tied_module(tied.optimizer_name);
    if (!key || tied.weight || !tied.master) continue;
    const Parameter state = tied;
    for (Parameter& layer : parameters) {
      // Only the values tell a tied layer from a frozen one of the same kind.
      const bool has_the_key = layer.name.substr(layer.name.find('.') + 1) == *key;
      if (layer.master || !layer.weight || !has_the_key || !rounds_to(*state.master, *layer.weight))
        continue;
      layer.kind = Parameter::Kind::kTrainable;
      layer.master = state.master;
      if (!tied.master) continue;
      layer.optimizer_name = state.optimizer_name;
      layer.slots = state.slots;
      tied = {};
    }
  }
  std::erase_if(parameters, [](const Parameter& one) { return !one.weight && !one.master; });
  require_whole_ties(checkpoint);
}

}  // namespace reshard::deepspeed
