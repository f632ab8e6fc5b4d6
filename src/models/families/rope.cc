#include "models/families/rope.h"

#include "base/text.h"
#include "containers/json.h"

namespace reshard {
namespace {

/// Megatron takes only the factor of Llama 3's scaling, and has these values built in.
constexpr auto kLlama3Scaling = std::to_array<std::pair<std::string_view, double>>(
    {{"low_freq_factor", 1}, {"high_freq_factor", 4}});
constexpr int64_t kLlama3Positions = 8192;
constexpr std::string_view kOriginalPositions = "original_max_position_embeddings";

/// Returns false for values that Megatron has no form for.
bool read_yarn(const Settings& rope, Architecture& model) {
  const std::optional<double> factor = rope.number("factor");
  if (!factor || *factor < 1 || rope.has("attention_factor")) return false;
  if (factor == 1) return true;
  model.yarn_factor = factor;
  model.yarn_positions =
      static_cast<double>(rope.count(kOriginalPositions).value_or(model.max_positions));
  if (rope.is_set("beta_fast")) model.yarn_beta_fast = rope.number("beta_fast");
  if (rope.is_set("beta_slow")) model.yarn_beta_slow = rope.number("beta_slow");
  model.features.set(Feature::kUnroundedYarn, rope.has("truncate") && !rope.is_set("truncate"));
  // transformers heeds mscale only together with mscale_all_dim.
  if (!rope.is_set("mscale_all_dim")) return true;
  model.yarn_mscale = rope.number("mscale");
  model.yarn_mscale_all_dim = rope.number("mscale_all_dim");
  return rope.is_set("mscale");
}

void read_scaling(const Settings& rope, const ConfigKeys& keys, Architecture& model) {
  const std::string_view kind = rope.text(rope.has("rope_type") ? "rope_type" : "type");
  const auto is_usual = [&](const auto& fixed) { return rope.number(fixed.first) == fixed.second; };
  model.rope_scaling = 1;
  if (rope.has("mrope_section")) model.rotary_sections = rope.get("mrope_section").dims();
  if (is_one_of(kind, {"", "default", "mrope"})) return;
  if (kind == "llama3" && std::ranges::all_of(kLlama3Scaling, is_usual) &&
      rope.count(kOriginalPositions) == kLlama3Positions) {
    model.rope_scaling = rope.number("factor");
  } else if (kind == "linear" && keys.local_rope_base) {
    model.linear_rope_scaling = rope.number("factor");
  } else if (!is_one_of(kind, {"yarn", "deepseek_yarn"}) || !read_yarn(rope, model)) {
    model.refused_settings.push_back(formatted("rope_scaling of type {} with these values", kind));
  }
}

Value yarn_value(const Architecture& model, Arena& arena) {
  const auto real = [&](std::optional<double> number) { return arena.real(number.value_or(0)); };
  const Value yarn = arena.dict(
      {{"rope_type", arena.string("yarn")},
       {"factor", real(model.yarn_factor)},
       {kOriginalPositions, arena.integer(static_cast<int64_t>(model.yarn_positions.value_or(0)))},
       {"beta_fast", real(model.yarn_beta_fast)},
       {"beta_slow", real(model.yarn_beta_slow)}});
  if (model.has(Feature::kUnroundedYarn)) arena.insert(yarn, "truncate", Arena::boolean(false));
  if (model.yarn_mscale_all_dim == 0) return yarn;
  arena.insert(yarn, "mscale", real(model.yarn_mscale));
  arena.insert(yarn, "mscale_all_dim", real(model.yarn_mscale_all_dim));
  return yarn;
}

Value scaling_value(const Architecture& model, const ConfigKeys& keys, Arena& arena) {
  const auto of_type = [&](std::string_view type, double factor) {
    return arena.dict({{"rope_type", arena.string(type)}, {"factor", arena.real(factor)}});
  };
  if (model.yarn_factor != 1) return yarn_value(model, arena);
  if (const double factor = model.linear_rope_scaling.value_or(1); factor != 1)
    return of_type("linear", factor);
  if (const double factor = model.rope_scaling.value_or(1); factor != 1) {
    const Value scaling = of_type("llama3", factor);
    arena.insert(scaling, kOriginalPositions, arena.integer(kLlama3Positions));
    for (const auto& [key, value] : kLlama3Scaling) arena.insert(scaling, key, arena.real(value));
    return scaling;
  }
  return keys.default_scaling.empty() ? Value()
                                      : arena.dict({{"rope_type", arena.string("default")}});
}

}  // namespace

void read_rope(const Settings& config, const ConfigKeys& keys, Architecture& model) {
  Settings parameters = config.section("rope_parameters");
  if (keys.local_rope_base) {
    const Settings local = parameters.section("sliding_attention");
    model.local_rope_base =
        local.number("rope_theta")
            .value_or(config.number("rope_local_base_freq").value_or(*keys.local_rope_base));
    if (!is_one_of(local.text("rope_type"), {"", "default"}))
      model.refused_settings.emplace_back("rope_parameters that scale the windowed layers");
  }
  if (parameters.has("full_attention")) {
    if (!keys.local_rope_base)
      model.refused_settings.emplace_back("rope_parameters for each kind of layer");
    parameters = parameters.section("full_attention");
  }
  Settings rope = config.has("rope_scaling") ? config.section("rope_scaling") : parameters;
  if (rope.document().root.is_none() && !keys.default_scaling.empty())
    rope = {parse_json(keys.default_scaling), config.where()};

  model.rope_base = keys.rope_base;
  model.rotary_share = keys.rotary_share.value_or(1);
  if (const auto rotated = config.count("rotary_dim"); rotated && keys.rotary_share)
    model.rotary_share = static_cast<double>(*rotated) / static_cast<double>(model.head_size);
  for (const Settings& place : {config, parameters, rope}) {
    if (place.has("rope_theta")) model.rope_base = place.number("rope_theta");
    if (place.has("partial_rotary_factor"))
      model.rotary_share = place.number("partial_rotary_factor");
  }
  if (!keys.rotary_share && model.rotary_share != 1)
    model.refused_settings.emplace_back("partial_rotary_factor");
  read_scaling(rope, keys, model);
}

void write_rope(const Architecture& model, const ConfigKeys& keys, Arena& arena, Value config) {
  if (model.rope_base) arena.insert(config, "rope_theta", arena.real(*model.rope_base));
  if (keys.local_rope_base)
    arena.insert(config, "rope_local_base_freq", arena.real(model.local_rope_base.value_or(0)));
  if (keys.rotary_share)
    arena.insert(config, "partial_rotary_factor", arena.real(model.rotary_share.value_or(1)));
  if (const Value scaling = scaling_value(model, keys, arena); !scaling.is_none())
    arena.insert(config, "rope_scaling", scaling);
}

}  // namespace reshard
