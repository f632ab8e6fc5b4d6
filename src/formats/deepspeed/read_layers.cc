#include "formats/deepspeed/read_layers.h"

#include <algorithm>
#include <map>
#include <set>

#include "containers/torch/file.h"
#include "engine/input_file.h"
#include "engine/replicas.h"

namespace reshard::deepspeed {
namespace {

/// A layer that is a plain function has no file, so only param_shapes can tell that one is lost.
std::vector<LayerName> layers_of(const TagFolder& tag, int64_t tensor_ranks,
                                 std::span<const Checkpoint> ranks) {
  std::set<int64_t> numbers;
  bool has_tensor_axis = tensor_ranks > 1;
  for (const LayerName& layer : tag.layers()) {
    numbers.insert(layer.layer);
    has_tensor_axis = has_tensor_axis || layer.tensor_rank;
    if (layer.tensor_rank >= tensor_ranks) {
      throw damaged("{}: the checkpoint has only {} tensor-parallel ranks",
                    (tag.path() / layer.file()).string(), tensor_ranks)
          .with_hint(kMixedHint);
    }
  }
  for (const Checkpoint& rank : ranks) {
    for (const Parameter& parameter : rank.parameters) {
      if (const auto layer = pipeline_layer_of(parameter.optimizer_name)) numbers.insert(*layer);
    }
  }
  if (numbers.empty())
    throw not_found("{}: it is a pipeline's, and its layer_NN files are missing",
                    tag.path().string());
  std::vector<LayerName> layers;
  for (const int64_t number : numbers) {
    for (int64_t rank = 0; rank < tensor_ranks; ++rank)
      layers.push_back({number, has_tensor_axis ? std::optional(rank) : std::nullopt});
  }
  return layers;
}

/// Only the values tell a tied layer from a frozen one of the same kind.
bool rounds_to(const Tensor& master, const Tensor& weight) {
  constexpr int64_t kSampledElements = 4096;
  if (master.shape() != weight.shape() || !is_floating(weight.dtype())) return false;
  const auto sample = [&](const Tensor& tensor) {
    return tensor.flatten().narrow(0, 0, std::min(tensor.numel(), kSampledElements));
  };
  return are_identical(sample(master).cast(weight.dtype()), sample(weight));
}

}  // namespace

void add_layer_weights(const TagFolder& tag, int64_t tensor_ranks, std::span<Checkpoint> ranks) {
  const std::vector<LayerName> layers = layers_of(tag, tensor_ranks, ranks);
  std::vector<fs::path> files;
  files.reserve(layers.size());
  for (const LayerName& layer : layers) files.push_back(tag.path() / layer.file());
  require_files(files, tag.path().string());

  std::map<std::pair<int64_t, std::string>, std::pair<Checkpoint*, size_t>> trainable;
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::vector<Parameter>& parameters = ranks[rank].parameters;
    for (size_t i = 0; i < parameters.size(); ++i)
      trainable[{rank % tensor_ranks, parameters[i].optimizer_name}] = {&ranks[rank], i};
  }
  for (const LayerName& layer : layers) {
    const int64_t tensor_rank = layer.tensor_rank.value_or(0);
    Checkpoint& first_stage = ranks[tensor_rank];
    TorchFile file(first_stage.origin.files.emplace_back(tag.path() / layer.file()));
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
    throw damaged("{}: param_shapes names '{}', but its layer's file lacks it", tag.path().string(),
                  place.second)
        .with_hint(kMixedHint);
  }
}

void match_tied_layers(Checkpoint& checkpoint) {
  std::vector<Parameter>& parameters = checkpoint.parameters;
  for (Parameter& tied : parameters) {
    const std::optional<std::string> key = key_in_tied_module(tied.optimizer_name);
    if (!key || tied.weight || !tied.master) continue;
    const Parameter state = tied;
    for (Parameter& layer : parameters) {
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
}

}  // namespace reshard::deepspeed
