#include <map>
#include <unordered_map>
#include <unordered_set>

#include "containers/torch/rebuild.h"
#include "containers/torch/save.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/write/write.h"

namespace reshard::deepspeed {
namespace {

using Kind = Parameter::Kind;

Value ordered_dict(Arena& arena) {
  return arena.call(arena.global("collections", "OrderedDict"), {});
}

/// Copies a saved state dict, with its nesting and with whatever is no tensor. Each tensor is
/// replaced by the one of its name, which is taken out of `unplaced`, or else left out.
Value refilled(Value saved, const std::string& prefix, int depth,
               std::unordered_map<std::string, Tensor>& unplaced, TorchSaver& saver) {
  constexpr int kDeepestNesting = 16;
  Arena& arena = saver.arena();
  const Value result = ordered_dict(arena);
  if (!saved.is_mapping()) return result;
  if (saved.is(Value::Kind::kObject) && saved.object().has_state)
    Arena::set_state(result, saved.object().state);
  for (const auto& [key, value] : saved.pairs()) {
    const bool is_named = key.is(Value::Kind::kString);
    const std::string name = is_named ? prefix + std::string(key.text()) : "";
    if (is_named && is_tensor_call(value)) {
      if (const auto own = unplaced.extract(name))
        arena.insert(result, key, saver.value_of(own.mapped(), name));
    } else {
      arena.insert(result, key,
                   is_named && value.is_mapping() && depth < kDeepestNesting
                       ? refilled(value, name + ".", depth + 1, unplaced, saver)
                       : value);
    }
  }
  return result;
}

/// Makes a state dict of `weights` in the form of `saved`. Those that `saved` lacks come last.
Value state_dict_like(Value saved, std::span<const NamedTensor> weights, TorchSaver& saver) {
  std::unordered_map<std::string, Tensor> unplaced;
  for (const auto& [name, tensor] : weights) unplaced.emplace(name, tensor);
  const Value result = refilled(saved, "", 0, unplaced, saver);
  for (const auto& [name, tensor] : weights) {
    if (unplaced.contains(name)) saver.arena().insert(result, name, saver.value_of(tensor, name));
  }
  return result;
}

Output state_dict_file(std::string name, std::span<const NamedTensor> weights, Value like) {
  TorchSaver saver;
  return Output::of(std::move(name), saver.lay_out(state_dict_like(like, weights, saver)));
}

class ModelWriter {
 public:
  ModelWriter(const Checkpoint& rank, const ResumingJob& job, int64_t data_rank)
      : rank_(rank), job_(job), data_rank_(data_rank), source_(model_file_of(rank)) {}

  Layout lay_out(std::span<const Flat> flats) && {
    root_ = arena_.without(source_.document().root, "");
    set_default("lr_scheduler", {});
    set_default("sparse_tensor_module_names", arena_.collection(Value::Kind::kSet));
    set_default("skipped_steps", arena_.integer(0));
    for (const auto& [key, value] : saver_.tree_of(rank_.extras).fields()) set(key.text(), value);
    if (!is_pipeline(source_)) add_module();
    set("optimizer", {});
    set("param_shapes", flats.empty() ? shapes_without_optimizer() : shapes_of(flats));
    set("dp_world_size", arena_.integer(job_.data_ranks));
    set("mp_world_size", arena_.integer(job_.tensor_ranks * job_.stages));
    set("checkpoint_parallel_dimensions",
        arena_.dict({{"pp_degree", arena_.integer(job_.stages)},
                     {"tp_degree", arena_.integer(job_.tensor_ranks)}}));
    for (const auto& [key, value] : job_.fields.document().root.pairs()) set(key.text(), value);
    return saver_.lay_out(root_);
  }

 private:
  void add_module() {
    const Value buffers = arena_.list();
    const Value aliases = arena_.dict();
    const Value frozen_shapes = ordered_dict(arena_);
    const Value frozen_pieces = ordered_dict(arena_);
    std::unordered_map<const void*, const Parameter*> owners;
    for (const Parameter& parameter : rank_.parameters) {
      if (parameter.weight && !parameter.optimizer_name.empty())
        owners.emplace(parameter.weight->identity(), &parameter);
    }
    std::vector<NamedTensor> weights;
    for (const Parameter& parameter : rank_.parameters) {
      if (!parameter.weight || moe_expert_in(parameter.name)) continue;
      const Tensor& weight = *parameter.weight;
      const Parameter* owner = owners.emplace(weight.identity(), &parameter).first->second;
      const bool is_buffer = owner->kind == Kind::kBuffer;
      weights.push_back(
          {parameter.name, job_.is_stage3() && !is_buffer ? placeholder(weight.dtype()) : weight});
      if (is_buffer) {
        arena_.append(buffers, arena_.string(parameter.name));
      } else if (owner != &parameter) {
        arena_.insert(aliases, parameter.name, arena_.string(owner->name));
      } else if (parameter.optimizer_name.empty()) {
        arena_.insert(frozen_shapes, parameter.name, size_of(weight.shape()));
        arena_.insert(frozen_pieces, parameter.name,
                      saver_.value_of(frozen_piece(weight), parameter.name));
      }
    }
    set("module", state_dict_like(source_.get("module"), weights, saver_));
    set("buffer_names", buffers);
    set("shared_params", data_rank_ == 0 ? aliases : arena_.dict());
    // The engine looks up each of the job's frozen weights in these, unless they are None.
    const bool lists_frozen =
        job_.zero_stage >= 2 && !frozen_shapes.pairs().empty() && !excludes_frozen(source_);
    set("frozen_param_shapes", lists_frozen ? frozen_shapes : Value());
    set("frozen_param_fragments", lists_frozen ? frozen_pieces : Value());
  }

  /// Stage 3 lists each parameter as an empty tensor. One record serves all of them.
  Tensor placeholder(DType dtype) {
    return placeholders_.try_emplace(dtype, Tensor::zeros(dtype, {0})).first->second;
  }

  Tensor frozen_piece(const Tensor& weight) const {
    if (!job_.is_stage3()) return weight;
    return Partition({weight.numel()}, {}, job_.data_ranks, /*is_stage3=*/true)
        .slice_of({&weight, 1}, data_rank_);
  }

  Value shapes_of(std::span<const Flat> flats) {
    const Value list = arena_.list();
    for (const Flat& flat : flats) {
      const Value shapes = ordered_dict(arena_);
      for (const Parameter* member : flat.members[0])
        arena_.insert(shapes, member->optimizer_name, size_of(member->master.value().shape()));
      arena_.append(list, shapes);
    }
    return list;
  }

  /// param_shapes for files without an optimizer. The engine does not read it. It tells our reader
  /// which tensors are parameters, and so how they are cut and which layer files must exist.
  Value shapes_without_optimizer() {
    if (!source_.has("param_shapes") || job_.keeps_model_ranks) return source_.get("param_shapes");
    const Value shapes = ordered_dict(arena_);
    for (const Parameter& one : rank_.parameters) {
      if (one.weight && !one.optimizer_name.empty())
        arena_.insert(shapes, one.optimizer_name, size_of(one.weight->shape()));
    }
    return arena_.list({shapes});
  }

  Value size_of(const Dims& shape) {
    return arena_.call(size_class_, {arena_.integers(shape, Value::Kind::kTuple)});
  }
  void set(std::string_view key, Value value) { root_ = arena_.with(root_, key, value); }
  void set_default(std::string_view key, Value value) {
    if (!root_.find(key)) set(key, value);
  }

  const Checkpoint& rank_;
  const ResumingJob& job_;
  int64_t data_rank_;
  Settings source_;
  TorchSaver saver_;
  Arena& arena_ = saver_.arena();
  Value size_class_ = arena_.global("torch", "Size");
  Value root_;
  std::map<DType, Tensor> placeholders_;
};

void add_layer_files(std::span<const Checkpoint> ranks, int64_t tensor_rank, int64_t tensor_ranks,
                     std::vector<Output>& outputs) {
  std::map<int64_t, std::map<std::string, Tensor>> layers;
  for (size_t rank = tensor_rank; rank < ranks.size(); rank += tensor_ranks) {
    for (const auto& [name, tensor] : ranks[rank].weights()) {
      const std::optional<int64_t> layer = pipeline_layer_of(name);
      if (!layer)
        throw unsupported("the files do not tell which of the pipeline's layers '{}' belongs to",
                          name);
      layers[*layer].emplace(name.substr(name.find('.') + 1), tensor);
    }
  }
  // A layer without weights has a file too, and the loader asks for it.
  std::map<int64_t, std::pair<LayerName, Value>> saved;
  for (const auto& [file, document] : ranks[tensor_rank].templates) {
    if (const std::optional<LayerName> name = LayerName::parse(file)) {
      saved[name->layer] = {*name, document.root};
      layers.try_emplace(name->layer);
    }
  }
  for (const auto& [layer, by_key] : layers) {
    const auto& [old_name, like] = saved[layer];
    const LayerName name{layer, tensor_ranks > 1 || old_name.tensor_rank
                                    ? std::optional(tensor_rank)
                                    : std::nullopt};
    std::vector<NamedTensor> weights;
    for (const auto& [key, tensor] : by_key) weights.push_back({key, tensor});
    outputs.push_back(state_dict_file(name.file(), weights, like));
  }
}

void add_expert_files(const Checkpoint& rank, int64_t model_rank, std::vector<Output>& outputs) {
  std::map<std::string, int64_t> layers;
  std::map<std::pair<int64_t, int64_t>, std::vector<NamedTensor>> experts;
  for (NamedTensor& weight : rank.weights()) {
    const std::optional<Numbered> expert = moe_expert_in(weight.name);
    if (!expert) continue;
    const int64_t layer = layers.emplace(expert->prefix, std::ssize(layers)).first->second;
    experts[{layer, expert->number}].push_back(std::move(weight));
  }
  for (const auto& [place, weights] : experts)
    outputs.push_back(
        state_dict_file(expert_file(place.first, place.second, model_rank), weights, {}));
}

}  // namespace

Layout lay_out_model_file(const Checkpoint& rank, std::span<const Flat> flats,
                          const ResumingJob& job, int64_t data_rank) {
  return ModelWriter(rank, job, data_rank).lay_out(flats);
}

bool has_frozen_weights(const Checkpoint& rank) {
  std::unordered_set<const void*> trained;
  for (const Parameter& one : rank.parameters) {
    if (one.weight && !one.optimizer_name.empty()) trained.insert(one.weight->identity());
  }
  return std::ranges::any_of(rank.parameters, [&](const Parameter& one) {
    return one.weight && one.kind != Kind::kBuffer && !trained.contains(one.weight->identity());
  });
}

std::vector<Output> layer_and_expert_files(std::span<const Checkpoint> ranks,
                                           const ResumingJob& job) {
  std::vector<Output> outputs;
  const bool has_layers = is_pipeline(model_file_of(ranks[0]));
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    if (has_layers && rank < job.tensor_ranks)
      add_layer_files(ranks, rank, job.tensor_ranks, outputs);
    add_expert_files(ranks[rank], rank, outputs);
  }
  return outputs;
}

}  // namespace reshard::deepspeed
