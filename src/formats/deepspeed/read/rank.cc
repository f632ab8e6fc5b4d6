#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "formats/deepspeed/partition.h"
#include "formats/deepspeed/read/read.h"
#include "state/names.h"
#include "storage/input_file.h"

namespace reshard::deepspeed {
namespace {

using Kind = Parameter::Kind;

/// The name without any wrappers, since param_shapes and the state dict may have different ones.
std::string bare_name(std::string_view name) {
  std::string result = without_wrappers(name);
  while (result.starts_with("module.")) result = replaced(result, "module.", "");
  return result;
}

void require_same_step(const TorchFile& file, const TorchFile& first) {
  for (const char* key : {"global_steps", "dp_world_size"}) require_same_number({key}, file, first);
}

std::vector<Tensor> frozen_pieces_in(TorchFile& file, std::span<const Pair> shapes, int64_t ranks) {
  std::unordered_map<std::string_view, Value> saved;
  for (const auto& [name, piece] : file.root().get("frozen_param_fragments").fields())
    saved[name.text()] = piece;
  std::vector<Tensor> pieces;
  for (const auto& [name, shape] : shapes) {
    const Tensor piece = file.tensor(saved[name.text()], name.text());
    const Dims share{divide_up(checked_numel(shape.dims()), ranks)};
    // The int8 codes of a quantized weight may be padded. They are never read.
    pieces.push_back(piece.dtype() == DType::kInt8 && piece.numel() > share[0]
                         ? piece.flatten().narrow(0, 0, share[0])
                         : piece.reshape(share));
  }
  return pieces;
}

class RankReader {
 public:
  RankReader(const TagFolder& tag, int64_t model_rank, const TorchFile& first)
      : tag_(tag),
        model_rank_(model_rank),
        first_(first),
        file_(tag.model_file(model_rank)),
        fields_(file_.keep(file_.root()), file_.name()) {
    rank_.origin.path = file_.path();
    rank_.templates[kModelTemplate] = fields_.document();
  }

  Checkpoint read(bool reads_state) && {
    require_same_step(file_, first_);
    for (const char* key : {"ds_autoep_layers", "autoep_layers"}) {
      if (fields_.is_set(key))
        throw unsupported("{}: it was saved with AutoEP ({}), which cannot be read", file_.name(),
                          key);
    }
    rank_.extras = file_.entries_except(
        [&](std::string_view key) { return is_layout_key(key) || !fields_.has(key); });
    if (fields_.has("module")) add_weights(file_.tensors_in(fields_.get("module")));
    add_experts();
    for (const Value name : items_if_any(fields_.get("buffer_names"))) {
      if (Parameter* buffer = find(name.text())) buffer->kind = Kind::kBuffer;
    }
    if (tag_.is_stage3()) add_frozen_pieces();
    add_trainable(reads_state);
    add_aliases();
    if (fields_.has("param_shapes")) classify_unlisted();
    return std::move(rank_);
  }

 private:
  void add_weights(std::vector<NamedTensor> weights) {
    for (auto& [name, tensor] : weights) {
      positions_.emplace(bare_name(name), rank_.parameters.size());
      rank_.parameters.push_back({.name = std::move(name), .weight = std::move(tensor)});
    }
  }

  Parameter* find(std::string_view name) {
    const auto position = positions_.find(bare_name(name));
    return position == positions_.end() ? nullptr : &rank_.parameters[position->second];
  }

  Parameter& find_or_add(const std::string& name) {
    if (Parameter* known = find(name)) return *known;
    positions_.emplace(bare_name(name), rank_.parameters.size());
    return rank_.parameters.emplace_back();
  }

  void add_experts() {
    constexpr int64_t kMostExperts = 1 << 16;
    const Dims counts = fields_.has("num_experts") ? fields_.get("num_experts").dims() : Dims();
    std::vector<Location>& files = rank_.origin.files;
    for (size_t layer = 0; layer < counts.size(); ++layer) {
      for (int64_t expert = 0; expert < std::min(counts[layer], kMostExperts); ++expert)
        files.push_back(tag_.path() /
                        expert_file(static_cast<int64_t>(layer), expert, model_rank_));
    }
    require_files(files, tag_.path().string());
    Prefetcher<TorchFile> opened = open_torch_files(tag_.path().context(), files);
    for (size_t i = 0; i < files.size(); ++i) {
      TorchFile file = opened.next();
      add_weights(reading(file.name(), [&] { return file.tensors_in(file.root()); }));
    }
  }

  void add_frozen_pieces() {
    const int64_t ranks = partition_ranks(fields_);
    const std::span<const Pair> shapes = fields_.get("frozen_param_shapes").fields();
    std::vector<std::vector<Tensor>> pieces(shapes.size());
    Prefetcher<std::vector<Tensor>> of_ranks(tag_.path().context(), ranks, [&](size_t data_rank) {
      TorchFile file(tag_.model_file(model_rank_, static_cast<int64_t>(data_rank)));
      require_same_step(file, first_);
      return reading(file.name(), [&] { return frozen_pieces_in(file, shapes, ranks); });
    });
    for (int64_t data_rank = 0; data_rank < ranks; ++data_rank) {
      const std::vector<Tensor> own = of_ranks.next();
      for (size_t i = 0; i < shapes.size(); ++i) pieces[i].push_back(own[i]);
    }
    for (size_t i = 0; i < shapes.size(); ++i) {
      const Dims shape = shapes[i].value.dims();
      Parameter& frozen = find_or_add(std::string(shapes[i].key.text()));
      if (frozen.name.empty()) frozen.name = shapes[i].key.text();
      frozen.kind = Kind::kFrozen;
      const Tensor whole = Partition({numel_of(shape)}, {}, ranks, /*is_stage3=*/true)
                               .join(pieces[i])[0]
                               .reshape(shape);
      frozen.weight = unless_quantized(whole, frozen);
    }
  }

  /// Makes a quantized frozen weight unreadable: before release 0.20, only its codes are saved. Its
  /// empty placeholder in the state dict still has the dtype that the model ran in.
  Tensor unless_quantized(const Tensor& whole, const Parameter& frozen) const {
    constexpr const char* kSetting = "zero_quantized_nontrainable_weights";
    const bool ran_as_float = frozen.weight && is_floating(frozen.weight->dtype());
    if (whole.dtype() != DType::kInt8 || !(ran_as_float || zero_config(fields_).is_set(kSetting)))
      return whole;
    return Tensor::unreadable(
        ran_as_float ? frozen.weight->dtype() : training_dtype(fields_), whole.shape(),
        unsupported("{}: with {}, '{}' was saved as int8 codes without their scales", file_.name(),
                    kSetting, frozen.name)
            .with_cause(Cause::kUnreadableTensor));
  }

  void add_trainable(bool reads_state) {
    const bool has_state =
        !tag_.is_universal() && tag_.has_optimizer_files() && (reads_state || tag_.is_stage3());
    for (Parameter& state :
         has_state ? read_zero_state(tag_, model_rank_, rank_) : std::vector<Parameter>()) {
      Parameter& parameter = find_or_add(state.optimizer_name);
      state.name = parameter.name;
      state.weight = parameter.weight;
      parameter = std::move(state);
    }
    for (const std::vector<NamedShape>& flat : flat_layout(fields_)) {
      for (const NamedShape& entry : flat) mark_trainable(find_or_add(entry.name), entry);
    }
    if (!reads_state) {
      rank_.optimizer.reset();
      for (Parameter& parameter : rank_.parameters) parameter.slots.clear();
    }
  }

  /// Stage 3 saves an empty placeholder for a weight, and runs on the rounded master copy.
  void mark_trainable(Parameter& parameter, const NamedShape& entry) const {
    parameter.kind = Kind::kTrainable;
    parameter.optimizer_name = entry.name;
    if (tag_.is_stage3() || (tag_.is_universal() && !parameter.weight)) {
      const DType dtype = parameter.weight ? parameter.weight->dtype() : training_dtype(fields_);
      if (parameter.name.empty()) parameter.name = entry.name;
      parameter.weight = parameter.master
                             ? parameter.master->cast(dtype)
                             : Tensor::unreadable(dtype, entry.shape,
                                                  not_found("{}: '{}' is in none of its files",
                                                            tag_.path(), entry.name));
    } else if (parameter.weight && parameter.weight->shape() != entry.shape) {
      throw Malformed("'{}' is {}, but param_shapes has {}", entry.name,
                      parameter.weight->describe(), to_string(entry.shape));
    }
  }

  /// Ties the weights that shared_params lists. Releases before 0.9.2 show a tie only as one view
  /// that is saved twice.
  void add_aliases() {
    std::unordered_map<const void*, const Parameter*> owners;
    for (const Parameter& parameter : rank_.parameters) {
      if (parameter.weight && parameter.kind == Kind::kTrainable)
        owners.emplace(parameter.weight->identity(), &parameter);
    }
    const auto tie = [](Parameter& alias, const Parameter& owner) {
      alias = {
          .name = alias.name, .kind = owner.kind, .weight = owner.weight, .master = owner.master};
    };
    for (Parameter& alias : rank_.parameters) {
      const auto owner = alias.weight && alias.kind == Kind::kUnknown
                             ? owners.find(alias.weight->identity())
                             : owners.end();
      if (owner != owners.end()) tie(alias, *owner->second);
    }
    for (const auto& [alias_name, owner_name] : first_.root().get("shared_params").fields()) {
      Parameter* alias = find(alias_name.text());
      const Parameter* owner = find(owner_name.text());
      if (alias == nullptr || alias->kind != Kind::kUnknown) continue;
      if (owner != nullptr && owner->weight) {
        // Stages 1 and 2 tell ties by their addresses, and all empty tensors have the same one.
        if (tag_.is_stage3() || owner->weight->numel() > 0) tie(*alias, *owner);
      } else if (tag_.is_stage3()) {
        alias->weight.reset();  // Its owner was frozen, and left out of the save.
      }
    }
    std::erase_if(rank_.parameters,
                  [](const Parameter& one) { return !one.weight && one.optimizer_name.empty(); });
  }

  /// Stage 1 and older releases do not list frozen weights, so any weight that is left is frozen.
  /// In stage 3, those releases did not save its elements at all.
  void classify_unlisted() {
    for (Parameter& parameter : rank_.parameters) {
      if (parameter.kind != Kind::kUnknown || !parameter.weight) continue;
      const bool is_module_state = parameter.name.ends_with("_extra_state");
      parameter.kind = is_module_state ? Kind::kBuffer : Kind::kFrozen;
      if (!tag_.is_stage3() || is_module_state || parameter.weight->numel() > 0) continue;
      parameter.weight =
          Tensor::unreadable(parameter.weight->dtype(), parameter.weight->shape(),
                             not_found("{}: '{}' is frozen or tied, and this release of DeepSpeed "
                                       "saved only a stand-in for it",
                                       file_.name(), parameter.name)
                                 .with_cause(Cause::kUnreadableTensor));
    }
  }

  const TagFolder& tag_;
  int64_t model_rank_;
  const TorchFile& first_;
  TorchFile file_;
  Settings fields_;
  Checkpoint rank_;
  std::unordered_map<std::string, size_t> positions_;
};

}  // namespace

Checkpoint read_model_rank(const TagFolder& tag, int64_t model_rank, const TorchFile& first,
                           bool reads_state) {
  return reading(tag.model_file(model_rank),
                 [&] { return RankReader(tag, model_rank, first).read(reads_state); });
}

}  // namespace reshard::deepspeed
