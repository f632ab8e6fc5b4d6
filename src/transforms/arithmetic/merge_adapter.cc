#include "transforms/arithmetic/merge_adapter.h"

#include <unordered_map>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "models/transformers/live_model.h"
#include "state/adapter.h"
#include "state/adapter_config.h"
#include "state/names.h"
#include "state/parameters.h"
#include "state/tied_head.h"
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
      .with_hint("put that file beside the weights");
}

/// Changes the weights of `model` by one adapter, and collects all that does not fit.
class AdapterMerger {
 public:
  AdapterMerger(Checkpoint& model, const AdapterParts& adapter, const LoraConfig& lora,
                Settings config)
      : model_(model), adapter_(adapter), lora_(lora), config_(std::move(config)) {
    for (size_t i = 0; i < model.parameters.size(); ++i) {
      const std::string& name = model.parameters[i].name;
      places_.emplace(name, i);
      if (lora.targets_parameter(name)) targeted_[module_above(name)].push_back(name);
      if (is_head(name)) head_ = name;
      if (is_input_embedding(name) && embedding_.empty()) embedding_ = name;
    }
    is_tied_ = ties_head(config_.document().root) && !head_.empty() && !embedding_.empty() &&
               are_identical(weight(embedding_), weight(head_));
  }

  /// Puts trained tensors in the place of the base's.
  void replace(std::span<const NamedTensor> tensors) {
    std::set<std::string> replaced_names;
    for (const auto& [name, tensor] : tensors) {
      replace_one(name, tensor);
      replaced_names.insert(name);
    }
    // A copy in `modules_to_save` is trained apart from its twin, unless peft was told to tie them.
    for (const auto& [own, twin] : {std::pair(embedding_, head_), std::pair(head_, embedding_)}) {
      if (is_tied_ && replaced_names.contains(own) && !replaced_names.contains(twin) &&
          (!lora_.saves_whole(own) || lora_.settings().is_set("ensure_weight_tying")))
        weight(twin) = weight(own);
    }
  }

  void add_factors() {
    for (const auto& [wrapper, factors] : adapter_.factors) {
      const std::string name = target_of(wrapper, factors);
      if (name.empty()) continue;
      reading_module(wrapper.first, [&] { add_to(name, factors); });
    }
    if (is_tied_ && lora_.settings().is_set("ensure_weight_tying") &&
        adapted_.contains(embedding_) && !adapted_.contains(head_))
      weight(head_) = weight(embedding_);
  }

  void set_tokens() {
    for (const auto& [module, rows] : adapter_.tokens) {
      std::vector<std::string> names{module + ".weight"};
      if (is_tied_ && names[0] == embedding_ && !lora_.saves_whole(head_) &&
          !adapter_.tokens.contains(module_above(head_)))
        names.push_back(head_);
      for (const std::string& name : names) {
        if (!has(name)) continue;
        reading_module(
            module, [&] { set(name, with_tokens(weight(name), lora_.tokens_of(module), rows)); });
      }
    }
  }

  /// A base with more layers than the adapter's own would take every factor without a fault.
  void find_bare_layers(const std::optional<transformers::LiveModel>& live) {
    std::set<std::string> kinds;
    for (const std::string& name : adapted_) kinds.insert(without_numbers(name));
    for (const Parameter& one : model_.parameters) {
      if (!adapted_.contains(one.name) && kinds.contains(without_numbers(one.name)) &&
          (lora_.surely_targets(module_above(one.name))) &&
          !(live && live->model.never_loads(one.name)))
        misfits_.push_back(formatted("'{}' is a target, but has no adapter", one.name));
    }
  }

  const std::vector<std::string>& misfits() const { return misfits_; }
  int64_t adapted() const { return std::ssize(adapted_); }

  /// Brings the head and the config into line with the merged weights.
  void finish() {
    if (!config_.document().root.is_mapping()) return;
    const auto arena = std::make_shared<Arena>();
    const Value given = arena->retain(config_.document());
    Value root = given;
    const auto set_everywhere = [&](std::string_view key, Value value) {
      const Value text = root.get("text_config");
      if (text.is_mapping()) root = arena->with(root, "text_config", arena->with(text, key, value));
      if (!text.is_mapping() || root.find(key)) root = arena->with(root, key, value);
    };
    const std::string_view task = lora_.settings().text("task_type");
    if (has_new_head_ && !head_.empty() &&
        is_one_of(task, {"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"})) {
      std::erase_if(model_.parameters, [&](const Parameter& one) { return one.name == head_; });
      model_.notes.add(formatted("left out '{}', since the adapter has a head of its own", head_));
    } else if (is_tied_ && are_identical(weight(embedding_), weight(head_))) {
      weight(head_) = weight(embedding_);
    } else if (is_tied_) {
      model_.origin.has_restored_head = false;
      set_everywhere("tie_word_embeddings", Arena::boolean(false));
      root = arena->with(root, "tie_word_embeddings", Arena::boolean(false));
      model_.notes.add("the adapter changes the embedding and the head apart, so they are untied");
    }
    if (tokens_) {
      set_everywhere("vocab_size", arena->integer(*tokens_));
      model_.notes.add(
          formatted("the adapter has {} tokens: set vocab_size in config.json", *tokens_));
    }
    if (root.identity() != given.identity()) model_.config = {arena, root};
  }

  /// An embedding and a head that had one size must still have one.
  void check_vocabulary() {
    if (tokens_ && !head_.empty() && !has_new_head_ && weight(head_).shape().at(0) != tokens_)
      misfits_.push_back(
          formatted("the embedding has {} tokens, and '{}' has not", *tokens_, head_));
  }

 private:
  Tensor& weight(const std::string& name) {
    return model_.parameters[places_.at(name)].weight.value();
  }
  bool has(const std::string& name) {
    if (!places_.contains(name)) misfits_.push_back(formatted("'{}' is not in the base", name));
    return places_.contains(name);
  }
  void set(const std::string& name, const Tensor& exact) {
    const DType dtype = weight(name).dtype();
    if (!dequantizes(dtype) || dtype == DType::kFloat64)
      throw unsupported("{}: '{}' is {}, into which no adapter is merged", model_.origin.path, name,
                        name_of(dtype));
    weight(name) = exact.rounded(dtype, name);
  }
  void reading_module(const std::string& module, const std::function<void()>& change) {
    try {
      change();
    } catch (const Malformed& problem) {
      misfits_.push_back(formatted("'{}': {}", module, problem.what()));
    }
  }

  void replace_one(const std::string& name, const Tensor& tensor) {
    if (!places_.contains(name) && lora_.saves_whole(name)) {
      places_.emplace(name, model_.parameters.size());
      model_.parameters.push_back({.name = name, .weight = tensor});
      has_new_head_ = true;
      return;
    }
    if (!has(name)) return;
    const Tensor old = weight(name);
    const bool has_other_rows =
        old.rank() > 0 && old.rank() == tensor.rank() &&
        std::ranges::equal(std::span(old.shape()).subspan(1), std::span(tensor.shape()).subspan(1));
    const bool may_grow = name == embedding_ || lora_.saves_whole(name) ||
                          (!head_.empty() && module_above(name) == module_above(head_));
    if (old.shape() != tensor.shape() && !(has_other_rows && may_grow)) {
      misfits_.push_back(formatted("'{}' has the shape {}, but the base has {}", name,
                                   to_string(tensor.shape()), to_string(old.shape())));
      return;
    }
    if (name == embedding_ && old.shape() != tensor.shape()) tokens_ = tensor.shape()[0];
    const bool are_floats = is_floating(old.dtype()) && is_floating(tensor.dtype());
    weight(name) = are_floats ? tensor.rounded(old.dtype(), name) : tensor;
  }

  bool is_stack(const std::string& name) {
    return lora_.targets_parameter(name) && weight(name).rank() == 3;
  }
  std::vector<Orientation> orientations(const std::string& name, const LoraFactors& factors) {
    return orientations_for(factors, weight(name).shape(), is_stack(name));
  }

  /// The weight that some factors adapt. It is empty if none fits them.
  std::string target_of(const AdapterParts::Wrapper& wrapper, const LoraFactors& factors) {
    const auto& [module, depth] = wrapper;
    std::vector<std::string> names{module + ".weight"};
    if (targeted_.contains(module)) names = targeted_.at(module);
    if (!has(names[0])) return "";
    const std::string first = names[0];
    std::erase_if(names,
                  [&](const std::string& name) { return orientations(name, factors).empty(); });
    if (names.size() == 1) return names[0];
    // The outermost wrapper is that of the module's last parameter, which is the down projection.
    const auto is_down = [](const std::string& name) { return name.ends_with(".down_proj"); };
    if (names.size() == 2 && is_down(names[0]) != is_down(names[1]))
      return names[is_down(names[0]) == (depth == 0) ? 0 : 1];
    misfits_.push_back(
        names.empty()
            ? formatted("factors of {} and {} do not fit '{}', which is {}",
                        factors.a.value().describe(), factors.b.value().describe(), first,
                        weight(first).describe())
            : formatted("the factors of '{}' fit more than one of its parameters", module));
    return "";
  }

  /// The shapes tell the orientation, unless the weight is square.
  Orientation orientation_of(const std::string& name, const LoraFactors& factors) {
    using enum Orientation;
    if (const auto fitting = orientations(name, factors); fitting.size() == 1) return fitting[0];
    const std::string_view type = config_.text("model_type");
    const std::string module = module_above(name);
    if (!is_stack(name)) {
      // peft overrules `fan_in_fan_out` by the kind of each layer, and these types have Conv1D.
      const std::string layer = module.substr(module.rfind('.') + 1);
      if (is_one_of(type, {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}))
        return layer.starts_with("c_") || layer == "q_attn" ? kInputsFirst : kOutputsFirst;
      const bool is_unknown = transformers::classes_of(type).empty();
      return is_unknown && lora_.settings().is_set("fan_in_fan_out") ? kInputsFirst : kOutputsFirst;
    }
    // Releases of peft differ in this, but each treats all stacks of one module alike.
    for (auto other = adapter_.factors.lower_bound({module, 0});
         other != adapter_.factors.end() && other->first.first == module; ++other) {
      const std::string sibling = target_of(other->first, other->second);
      if (!sibling.empty() && is_stack(sibling) && orientations(sibling, other->second).size() == 1)
        return orientations(sibling, other->second)[0];
    }
    if (type == "gpt_oss") return kInputsFirst;
    throw ambiguous(
        "{}: the experts of '{}' are square, so it is unknown which way the adapter lies",
        model_.origin.path, name);
  }

  void add_to(const std::string& name, const LoraFactors& factors) {
    const std::string module = module_above(name);
    const std::string target = lora_.targets_parameter(name) ? name : module;
    const int64_t rank =
        factors.a.value().shape()[0] / (is_stack(name) ? weight(name).shape()[0] : 1);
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
    const auto merge = is_stack(name) ? stack_with_lora : with_lora;
    set(name, merge(weight(name), factors, orientation_of(name, factors), scale));
    if (const std::string bias = module + ".bias"; factors.bias && has(bias)) {
      set(bias, weighted_sum(std::array{weight(bias), *factors.bias}, {1, scale}));
    }
  }

  Checkpoint& model_;
  const AdapterParts& adapter_;
  const LoraConfig& lora_;
  /// The model's config.json, which may be empty.
  Settings config_;
  std::unordered_map<std::string, size_t> places_;
  /// The parameters that `target_parameters` names, by their modules.
  std::unordered_map<std::string, std::vector<std::string>> targeted_;
  std::string embedding_;
  std::string head_;
  bool is_tied_ = false;
  bool has_new_head_ = false;
  /// The number of tokens, if the adapter has changed it.
  std::optional<int64_t> tokens_;
  std::set<std::string> adapted_;
  std::vector<std::string> misfits_;
};

/// How many of the adapted modules a base with these names lacks.
int64_t count_absent(const AdapterParts& adapter, std::span<const Parameter> base) {
  std::set<std::string> modules;
  for (const Parameter& one : base) modules.insert(module_above(one.name));
  return std::ranges::count_if(
      adapter.factors, [&](const auto& entry) { return !modules.contains(entry.first.first); });
}

/// The base with the adapter's side files. The run's own tokenizer may have more tokens.
Checkpoint base_for(const Checkpoint& run, const Checkpoint* like, const Settings& settings) {
  if (like == nullptr || like->parameters.empty() || is_adapter(like->weights())) {
    const std::string_view named = settings.text("base_model_name_or_path");
    throw usage_error("{}: it holds an adapter without its base", run.origin.path)
        .with_hint(message("pass {} with the folder of {}", option::kLike,
                           named.empty() ? "the base model" : named));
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
  const AdapterParts adapter = parts_of_adapter(run);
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

  // An adapter has the names of the live model. Under transformers 4, those were the files' names.
  const Settings config = transformers::config_of(model);
  const std::optional<transformers::LiveModel> live = transformers::live_model_of(model, config);
  if (!is_whole && live &&
      count_absent(adapter, live->parameters) <= count_absent(adapter, model.parameters))
    model.parameters = live->parameters;

  AdapterMerger merger(model, adapter, lora, config);
  if (!is_whole) merger.replace(adapter.plain);
  merger.replace(adapter.copies);
  merger.set_tokens();
  merger.add_factors();
  merger.check_vocabulary();
  if (!is_whole) merger.find_bare_layers(live);
  if (!merger.misfits().empty()) {
    throw usage_error("{}: the adapter does not fit {}:", path,
                      is_whole ? "the base that was saved with it" : model.origin.path.string())
        .with_details(merger.misfits())
        .with_hint("check that the base and adapter_config.json are those of this run");
  }
  merger.finish();
  model.notes.add("merged the adapter into " + counted(merger.adapted(), "weight"));
  return model;
}

}  // namespace reshard
