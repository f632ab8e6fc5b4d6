#include "models/transformers/live_model.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "containers/json.h"
#include "models/transformers/patterns.h"
#include "models/transformers/ties.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/tied_head.h"

namespace reshard::transformers {
namespace {

/// The parameters without wrappers. A head that a reader added is left to the table's own ties.
std::vector<Parameter> plain_parameters(const Checkpoint& checkpoint) {
  std::vector<Parameter> parameters = checkpoint.parameters;
  for (Parameter& one : parameters) one.name = plain_name(one.name);
  if (checkpoint.origin.has_restored_head &&
      std::ranges::any_of(parameters, is_input_embedding, &Parameter::name))
    std::erase_if(parameters, [](const Parameter& one) { return is_head(one.name); });
  return parameters;
}

/// One weight for all whose names differ only in the numbers of layers and experts. That is enough
/// to tell classes apart, and takes no longer for a large model.
std::vector<Parameter> one_of_each(std::span<const Parameter> parameters) {
  std::vector<Parameter> sample;
  std::unordered_set<std::string> seen;
  for (const Parameter& one : parameters) {
    std::vector<std::string> parts = split(one.name, '.');
    std::ranges::replace_if(
        parts, [](const std::string& part) { return parse_count(part).has_value(); }, "0");
    if (one.weight && seen.insert(join(parts, ".")).second)
      sample.push_back({.name = one.name, .weight = one.weight});
  }
  return sample;
}

/// How well a checkpoint's modules fit a class.
struct ClassFit {
  /// The entries of the outline that no tensor fills, and the modules that no entry covers.
  int64_t missing = 0;
  int64_t extra = 0;
  /// The same, but only outside the base model.
  int64_t head_misfits = 0;
  /// Whether the checkpoint itself has a tensor of the head, and not only a weight tied to one.
  bool has_own_head = false;

  int64_t misfits() const { return missing + extra; }

  ClassFit(const Model& model, std::vector<Parameter> sample) {
    const ClassFacts& facts = model.facts();
    to_live(model, sample);
    const auto is_of_head = [&](std::string_view name) { return !is_within(name, facts.base); };
    has_own_head = std::ranges::any_of(sample, [&](const Parameter& one) {
      return is_of_head(one.name) && model.outlines(one.name);
    });
    restore_ties(model, sample);
    for (const std::string_view path : facts.outline) {
      const auto fills = [&](const Parameter& one) { return is_within(one.name, path); };
      if (std::ranges::any_of(sample, fills)) continue;
      ++missing;
      head_misfits += is_of_head(path) ? 1 : 0;
    }
    std::set<std::string> modules;
    for (const Parameter& one : sample) {
      if (model.outlines(one.name) || model.never_loads(one.name)) continue;
      const size_t start = is_of_head(one.name) ? 0 : facts.base.size() + 1;
      if (!modules.insert(one.name.substr(0, one.name.find('.', start))).second) continue;
      ++extra;
      head_misfits += is_of_head(one.name) ? 1 : 0;
    }
  }
};

/// The class that the checkpoint holds, and whether its head is certain.
std::pair<Model, bool> identify(std::vector<ClassFacts> classes, const Settings& config,
                                const std::vector<Parameter>& sample, const std::string& where) {
  const auto stated = std::ranges::find(classes, stated_class(config), &ClassFacts::name);
  const bool is_stated = stated != classes.end();
  if (is_stated) std::rotate(classes.begin(), stated, stated + 1);
  const Model first(classes[0], config, where);
  const ClassFit first_fit(first, sample);
  // A run that has the stated head and lacks a module of its base has lost that.
  if ((is_stated && first_fit.head_misfits == 0) ||
      (first_fit.missing == 0 && (first_fit.extra == 0 || (is_stated && first_fit.has_own_head))))
    return {first, first_fit.head_misfits == 0};

  std::pair best(first, first_fit);
  for (ClassFacts& facts : std::span(classes).subspan(1)) {
    const Model model(std::move(facts), config, where);
    const ClassFit fit(model, sample);
    if (fit.misfits() < best.second.misfits() && (!is_stated || fit.head_misfits == 0))
      best = {model, fit};
  }
  return {best.first, best.second.head_misfits == 0};
}

/// The steps by which a model's files hold these live parameters, as text that can be compared.
std::string arrangement_of(const Model& model, std::span<const Parameter> live) {
  std::string text;
  for (const Parameter& one : live) {
    for (const Scope& scope : model.scopes()) {
      for (const Fusion& fusion : scope.facts.fusions) {
        if (!match_whole(fusion.live[0], scope.inner(one.name).value_or(""))) continue;
        for (const Value step : fusion.steps) text += one.name + to_json(step, JsonStyle::kCompact);
      }
    }
  }
  return text;
}

}  // namespace

Settings config_of(const Checkpoint& checkpoint, const Checkpoint* like) {
  if (checkpoint.config) return {*checkpoint.config, "config.json"};
  const bool takes_like = like != nullptr && !checkpoint.side_file("config.json");
  return json_beside(takes_like ? *like : checkpoint, "config.json");
}

std::optional<int64_t> vocabulary_size_in(const Settings& config) {
  const std::optional<int64_t> of_text = config.section("text_config").count("vocab_size");
  return of_text ? of_text : config.count("vocab_size");
}

bool has_remote_code(const Settings& config) {
  return std::ranges::any_of(config.get("auto_map").fields(), [](const Pair& entry) {
    return entry.key.text().starts_with("AutoModel");
  });
}

std::string why_names_stay(const Settings& config, bool is_in_table) {
  if (is_in_table && !has_remote_code(config)) return "";
  return formatted("the tensors keep their names, since the model_type '{}' {}",
                   config.text("model_type"),
                   has_remote_code(config) ? "has remote code here" : "is not known");
}

bool is_retired_buffer(const NamedTensor& weight) {
  const auto ends_in = std::bind_front(ends_in_component, std::string_view(weight.name));
  return (ends_in("bias") && weight.tensor.rank() == 4) || ends_in("masked_bias") ||
         ends_in("rotary_emb.inv_freq") || ends_in("position_ids");
}

std::string_view stated_class(const Settings& config) {
  const Value names = config.get("architectures");
  if (!names.is_sequence() || names.items().empty() || !names.at(0).is(Value::Kind::kString))
    return "";
  // FSDP2 renames a model's class.
  const std::string_view name = names.at(0).text();
  return name.starts_with("FSDP") ? name.substr(4) : name;
}

std::optional<LiveModel> live_model_of(const Checkpoint& checkpoint, const Settings& config) {
  std::vector<ClassFacts> classes = classes_of(config.text("model_type"));
  if (classes.empty()) return std::nullopt;
  std::vector<Parameter> parameters = plain_parameters(checkpoint);
  const Checkpoint sample{.parameters = one_of_each(parameters)};
  if (sample.parameters.empty() || is_adapter(sample.weights())) return std::nullopt;
  const std::string_view stated = stated_class(config);
  const bool is_of_own_class =
      !stated.empty() && std::ranges::count(classes, stated, &ClassFacts::name) == 0;
  auto [model, is_certain] =
      identify(std::move(classes), config, sample.parameters, checkpoint.origin.path.string());

  Spelling spelling = to_live(model, parameters, !checkpoint.origin.was_renamed);
  std::vector<std::string> restored = restore_ties(model, parameters);
  // What the user has left out does not come back.
  for (const NamedTensor& unwanted :
       restored.empty() ? std::span<const NamedTensor>() : checkpoint.left_out) {
    if (std::erase(restored, unwanted.name) > 0)
      std::erase_if(parameters, [&](const Parameter& one) { return one.name == unwanted.name; });
  }
  return LiveModel{std::move(model),    std::move(parameters),
                   std::move(spelling), std::move(restored),
                   is_certain,          is_of_own_class};
}

Settings config_that_explains(const Checkpoint& one, const Checkpoint& other) {
  constexpr size_t kMostKindsOfTensors = 2000;
  std::array samples{one_of_each(plain_parameters(one)), one_of_each(plain_parameters(other))};
  const auto arena = std::make_shared<Arena>();
  const auto config_with = [&](Value type) {
    return Settings({arena, type.is_none() ? type : arena->dict({{"model_type", type}})},
                    "config.json");
  };
  if (samples[0].size() + samples[1].size() > kMostKindsOfTensors) return config_with({});
  const auto kinds_in = [](const std::vector<Parameter>& sample) {
    std::set<std::string> kinds;
    for (const Parameter& parameter : sample) kinds.insert(without_numbers(parameter.name));
    return kinds;
  };
  if (kinds_in(samples[0]) == kinds_in(samples[1])) return config_with({});

  Value found;
  std::set<std::string> arrangements;
  for (const std::string_view type : types_with_two_spellings()) {
    const Value name = arena->string(type);
    for (ClassFacts& facts : classes_of(type)) {
      if (facts.roles.empty() && facts.renames.empty()) continue;
      const Model model(std::move(facts), config_with(name), one.origin.path.string());
      auto live = samples;
      for (std::vector<Parameter>& sample : live)
        to_live(model, sample, /*adds_base_prefix=*/false);
      if (kinds_in(live[0]) != kinds_in(live[1])) continue;
      arrangements.insert(arrangement_of(model, live[0]));
      if (found.is_none()) found = name;
    }
  }
  return config_with(arrangements.size() == 1 ? found : Value());
}

}  // namespace reshard::transformers
