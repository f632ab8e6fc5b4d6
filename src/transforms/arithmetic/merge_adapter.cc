#include "transforms/arithmetic/merge_adapter.h"

#include <unordered_map>

#include "base/text.h"
#include "models/transformers/live_model.h"
#include "state/adapter.h"
#include "state/adapter_config.h"
#include "state/names.h"
#include "state/parameters.h"
#include "storage/files.h"
#include "transforms/arithmetic/adapted_base.h"
#include "transforms/arithmetic/adapter_parts.h"
#include "transforms/arithmetic/dequantize.h"
#include "transforms/arithmetic/formulas.h"
#include "transforms/arithmetic/lora_config.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

std::string module_above(const std::string& name) { return name.substr(0, name.rfind('.')); }

Settings adapter_settings(const Checkpoint& run, const Checkpoint* like) {
  for (const Checkpoint* owner : {&run, like}) {
    if (owner != nullptr && owner->side_file("adapter_config.json"))
      return json_beside(*owner, "adapter_config.json");
  }
  std::vector<NamedTensor> weights = run.weights();
  for (NamedTensor& weight : weights) weight.name = plain_name(weight.name);
  if (const std::optional<Document> made = adapter_config_for(run, weights, like))
    return {*made, "lora_train_meta.json"};
  throw ambiguous("{}: there is no adapter_config.json, and the tensors do not tell alpha",
                  run.origin.path)
      .with_hint("put that file beside the weights; peft's LoraConfig.save_pretrained writes it");
}

/// Whether peft has put the outputs first in stacks that are laid out so. Release 0.18 has not.
bool follows_layout_of_stacks(const Settings& adapter_config) {
  const std::string_view version = adapter_config.text("peft_version");
  return !version.empty() && !natural_less(version, "0.22");
}

/// Changes the weights of a base by one adapter, and collects all that does not fit.
class AdapterMerger {
 public:
  AdapterMerger(AdaptedBase& base, const AdapterParts& adapter, const LoraConfig& lora)
      : base_(base), adapter_(adapter), lora_(lora) {
    for (const Parameter& one : base.parameters()) {
      if (lora.targets_parameter(one.name)) targeted_[module_above(one.name)].push_back(one.name);
    }
  }

  /// Puts trained tensors in the place of the base's.
  void replace(std::span<const NamedTensor> tensors) {
    std::set<std::string> named;
    for (const NamedTensor& one : tensors) named.insert(base_.find(one.name).value_or(one.name));
    for (const NamedTensor& one : tensors) {
      const bool is_copy = lora_.saves_whole(one.name);
      if (is_copy && !base_.find(one.name)) base_.add(one.name, one.tensor);
      noting_misfit(one.name, [&] {
        const std::string name = in_base(one.name);
        base_.replace(name, one.tensor, /*may_resize=*/is_copy);
        // A copy is trained apart from its twins, unless peft was told to tie them.
        if (is_copy && !lora_.ties_copies()) return;
        for (const std::string& twin : base_.twins_of(name)) {
          if (!named.contains(twin)) base_.replace(twin, one.tensor, /*may_resize=*/true);
        }
      });
    }
  }

  /// peft gives the tokens to each tied module too, unless that has tokens or a copy of its own.
  void set_tokens() {
    std::set<std::string> named;
    for (const auto& entry : adapter_.tokens)
      named.insert(base_.find(entry.first + ".weight").value_or(""));
    for (const auto& entry : adapter_.tokens) {
      noting_misfit(entry.first, [&] {
        const std::string own = in_base(entry.first + ".weight");
        std::vector<std::string> names = base_.twins_of(own);
        std::erase_if(names, [&](const std::string& twin) {
          return named.contains(twin) || lora_.saves_whole(twin);
        });
        names.push_back(own);
        for (const std::string& name : names)
          set(name, with_tokens(base_.weight(name), lora_.tokens_of(entry.first), entry.second));
      });
    }
  }

  void add_factors() {
    for (const auto& entry : adapter_.factors) {
      const std::string& module = entry.first.first;
      noting_misfit(module,
                    [&] { add_to(target_of(entry.first, entry.second), module, entry.second); });
    }
    if (!lora_.ties_factors()) return;
    for (const std::string& name : adapted_) {
      for (const std::string& twin : base_.twins_of(name)) {
        if (!adapted_.contains(twin)) base_.weight(twin) = base_.weight(name);
      }
    }
  }

  /// A base with more layers than the adapter's own would take every factor without a fault.
  void find_bare_layers(const std::optional<transformers::LiveModel>& live) {
    std::set<std::string> kinds;
    for (const std::string& name : adapted_) kinds.insert(without_numbers(name));
    for (const Parameter& one : base_.parameters()) {
      if (adapted_.contains(one.name) || !kinds.contains(without_numbers(one.name))) continue;
      const bool is_loaded = !live || !live->model.never_loads(one.name);
      if (is_loaded && lora_.surely_targets(module_above(one.name)))
        misfits_.push_back(formatted("'{}' is a target, but has no adapter", one.name));
    }
  }

  /// How many of the adapted modules the base lacks.
  int64_t count_absent() const {
    return std::ranges::count_if(adapter_.factors, [&](const auto& entry) {
      return !targeted_.contains(entry.first.first) && !base_.find(entry.first.first + ".weight");
    });
  }
  const std::vector<std::string>& misfits() const { return misfits_; }
  int64_t adapted() const { return std::ssize(adapted_); }

 private:
  void noting_misfit(const std::string& subject, const std::function<void()>& change) {
    try {
      change();
    } catch (const Malformed& problem) {
      misfits_.push_back(formatted("'{}': {}", subject, problem.what()));
    }
  }
  std::string in_base(const std::string& name) const {
    const std::optional<std::string> found = base_.find(name);
    if (!found) throw Malformed("it is not in the base");
    return *found;
  }
  void set(const std::string& name, const Tensor& exact) {
    const DType dtype = base_.weight(name).dtype();
    if (!dequantizes(dtype) || dtype == DType::kFloat64)
      throw Malformed("no adapter is merged into {}", name_of(dtype));
    base_.weight(name) = exact.rounded(dtype, name);
  }

  bool is_stack(const std::string& name) {
    return lora_.targets_parameter(name) && base_.weight(name).rank() == 3;
  }
  std::vector<Orientation> orientations(const std::string& name, const LoraFactors& factors) {
    return orientations_for(factors, base_.weight(name).shape(), is_stack(name));
  }

  /// The weight that some factors adapt.
  std::string target_of(const AdapterParts::Wrapper& wrapper, const LoraFactors& factors) {
    const auto& [module, depth] = wrapper;
    std::vector<std::string> names = targeted_.contains(module)
                                         ? targeted_.at(module)
                                         : std::vector{in_base(module + ".weight")};
    const Tensor first = base_.weight(names[0]);
    std::erase_if(names,
                  [&](const std::string& name) { return orientations(name, factors).empty(); });
    if (names.size() == 1) return names[0];
    if (names.empty()) {
      throw Malformed("factors of {} and {} do not fit {}", factors.a.value().describe(),
                      factors.b.value().describe(), first.describe());
    }
    // The outermost wrapper is that of the module's last parameter, which is the down projection.
    const auto is_down = [](const std::string& name) { return name.ends_with(".down_proj"); };
    if (names.size() == 2 && is_down(names[0]) != is_down(names[1]))
      return names[is_down(names[0]) == (depth == 0) ? 0 : 1];
    throw Malformed("its factors fit more than one of its parameters");
  }

  /// peft overrules `fan_in_fan_out` by the kind of each layer. In an attention of GPT-2's kind,
  /// the fused projection shows that kind, since it has more outputs than inputs.
  Orientation orientation_of_square(const std::string& name) {
    bool has_inputs_first = transformers::classes_of(base_.config().text("model_type")).empty() &&
                            lora_.settings().is_set("fan_in_fan_out");
    if (const auto fused = base_.find(module_above(module_above(name)) + ".c_attn.weight")) {
      const Dims& shape = base_.weight(*fused).shape();
      has_inputs_first = shape.size() == 2 && shape[1] > shape[0];
    }
    return has_inputs_first ? Orientation::kInputsFirst : Orientation::kOutputsFirst;
  }

  /// Releases of peft differ in this, but each treats all stacks of one module alike.
  Orientation orientation_of_square_stack(const std::string& name, const std::string& module) {
    for (auto other = adapter_.factors.lower_bound({module, 0});
         other != adapter_.factors.end() && other->first.first == module; ++other) {
      const std::string sibling = target_of(other->first, other->second);
      if (is_stack(sibling) && orientations(sibling, other->second).size() == 1)
        return orientations(sibling, other->second)[0];
    }
    if (base_.config().text("model_type") == "gpt_oss") return Orientation::kInputsFirst;
    if (const auto down = base_.find(module + ".down_proj");
        down && name.ends_with(".gate_up_proj") && follows_layout_of_stacks(lora_.settings())) {
      const Dims& shape = base_.weight(name).shape();
      if (base_.weight(*down).shape() == Dims{shape[0], shape[1], shape[2] / 2})
        return Orientation::kOutputsFirst;
    }
    throw Malformed("'{}' is square, so it is not known which way its factors lie", name);
  }

  /// `module` is the adapter's own name for the module, which its patterns go by.
  void add_to(const std::string& name, const std::string& module, const LoraFactors& factors) {
    const Tensor weight = base_.weight(name);
    const std::string target = lora_.targets_parameter(name) ? name : module;
    const int64_t rank = factors.a.value().shape()[0] / (is_stack(name) ? weight.shape()[0] : 1);
    if (rank != lora_.rank_of(target))
      throw Malformed("its rank is {}, but adapter_config.json says {}", rank,
                      lora_.rank_of(target));
    if (factors.magnitude.has_value() != lora_.settings().is_set("use_dora"))
      throw Malformed("its lora_magnitude_vector does not go with use_dora");
    if (factors.bias.has_value() != lora_.settings().is_set("lora_bias") &&
        !factors.is_of_embedding)
      throw Malformed("the bias of its lora_B does not go with lora_bias");
    if (!adapted_.insert(name).second) throw Malformed("it has two adapters");

    const double scale = lora_.scale_of(target);
    const std::vector<Orientation> fitting = orientations(name, factors);
    if (is_stack(name)) {
      const Orientation orientation =
          fitting.size() == 1 ? fitting[0] : orientation_of_square_stack(name, module);
      set(name, stack_with_lora(weight, factors, orientation, scale));
    } else {
      set(name, with_lora(weight, factors,
                          fitting.size() == 1 ? fitting[0] : orientation_of_square(name), scale));
    }
    if (!factors.bias) return;
    const std::string bias = in_base(module + ".bias");
    set(bias, weighted_sum(std::array{base_.weight(bias), *factors.bias}, {1, scale}));
  }

  AdaptedBase& base_;
  const AdapterParts& adapter_;
  const LoraConfig& lora_;
  /// The parameters that `target_parameters` names, by their modules.
  std::unordered_map<std::string, std::vector<std::string>> targeted_;
  std::set<std::string> adapted_;
  std::vector<std::string> misfits_;
};

/// The base with the adapter's side files. The run's own tokenizer may have more tokens.
Checkpoint base_for(const Checkpoint& run, const Checkpoint* like, const Settings& settings) {
  if (like == nullptr || like->parameters.empty() || is_adapter(like->weights())) {
    const std::string_view named = settings.text("base_model_name_or_path");
    Message hint = message("pass {} with the folder of {}", option::kLike,
                           named.empty() ? "the base model" : named);
    // A relative path such as "models/base" has the same form as a name on the Hub.
    if (looks_like_model_id(named) && !is_folder(run.origin.path.context().locate(named)))
      hint += message(", or {}", option::kLike(formatted("hf://{}", named)));
    throw usage_error("{}: it holds an adapter without its base", run.origin.path).with_hint(hint);
  }
  require_unquantized(*like, "merged with an adapter");
  std::vector<NamedTensor> weights = like->weights();
  for (NamedTensor& weight : weights) weight.name = plain_name(weight.name);
  Checkpoint model{.parameters = parameters_of(weights),
                   .side_files = run.side_files,
                   .side_folders = run.side_folders,
                   .metadata = like->metadata,
                   .ignored_settings = run.ignored_settings,
                   .origin = like->origin,
                   .notes = run.notes};
  // A config.json beside an adapter is the run's, and may tell of a quantized base.
  if (like->side_file("config.json")) std::erase(model.side_files, run.side_file("config.json"));
  fill_side_files(model, *like);
  return model;
}

}  // namespace

bool lacks_base(const Checkpoint& run) {
  std::vector<NamedTensor> weights = run.weights();
  for (NamedTensor& weight : weights) {
    weight.name = plain_name(weight.name);
    // A model to which transformers has added the adapter lacks peft's prefix.
    if (!weight.name.starts_with("base_model.")) weight.name.insert(0, "base_model.model.");
  }
  return !holds_base_model(weights);
}

Checkpoint merge_adapter(const Checkpoint* like, Checkpoint run) {
  const Location path = run.origin.path;
  const auto is_added = [](const Parameter& one) { return is_added_by_adapter(one.name); };
  if (std::ranges::none_of(run.parameters, is_added) && !is_adapter(run.weights()))
    throw usage_error("{}: it holds no adapter to merge", path);
  const bool is_whole = !lacks_base(run);
  const LoraConfig lora(adapter_settings(run, like), run.ignored_settings, is_whole);
  const AdapterParts adapter = parts_of_adapter(run, is_whole);
  if (is_whole) {
    require_unquantized(run, "merged with an adapter");
    run.parameters = parameters_of(adapter.plain);
    run.origin.was_joined_by_rules = false;
  }
  Checkpoint model = is_whole ? std::move(run) : base_for(run, like, lora.settings());
  if (is_whole && like != nullptr) fill_side_files(model, *like);
  std::erase_if(model.side_files, [](const Location& file) {
    return is_one_of(file.filename(), {"adapter_config.json", "lora_train_meta.json"});
  });

  const Settings config = transformers::config_of(model);
  std::optional<transformers::LiveModel> live;
  if (!is_whole) live = transformers::live_model_of(model, config);
  AdaptedBase base(live ? live->parameters : model.parameters, model.parameters, config);
  // Under transformers 4 each expert was a module, as it is in the files.
  if (const int64_t absent = AdapterMerger(base, adapter, lora).count_absent();
      live && absent > 0) {
    AdaptedBase in_files(model.parameters, live->parameters, config);
    if (AdapterMerger(in_files, adapter, lora).count_absent() < absent) base = std::move(in_files);
  }

  AdapterMerger merger(base, adapter, lora);
  if (!is_whole) merger.replace(adapter.plain);
  merger.replace(adapter.copies);
  merger.set_tokens();
  merger.add_factors();
  if (!is_whole) merger.find_bare_layers(live);
  if (!merger.misfits().empty()) {
    throw usage_error("{}: the adapter does not fit {}:", path,
                      is_whole ? "the base that was saved with it" : model.origin.path.string())
        .with_details(merger.misfits())
        .with_hint("check that the base and adapter_config.json are those of this run");
  }
  if (!lora.class_ending().empty())
    base.change_head(live ? live->model.facts().base : "", lora.class_ending(), model.notes);
  std::move(base).finish(model);
  model.notes.add("merged the adapter into " + counted(merger.adapted(), "weight"));
  return model;
}

}  // namespace reshard
