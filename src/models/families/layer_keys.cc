#include "models/families/layer_keys.h"

#include <map>
#include <set>

#include "base/text.h"

namespace reshard {
namespace {

constexpr std::string_view kPatternKey = "hybrid_override_pattern";
constexpr std::string_view kKindsKey = "layers_block_type";

/// The letters of a hybrid's layers. The last two names are those of transformers before 5.18.
constexpr auto kLetters =
    std::to_array<std::pair<std::string_view, char>>({{"linear_attention", 'M'},
                                                      {"full_attention", '*'},
                                                      {"mlp", '-'},
                                                      {"moe", 'E'},
                                                      {"mamba", 'M'},
                                                      {"attention", '*'}});

/// Reads a hybrid's pattern from either of its keys. `prefix` picks those of another stack.
std::string pattern_in(const Settings& config, std::string_view prefix) {
  const Value kinds = config.get(formatted("{}{}", prefix, kKindsKey));
  if (kinds.is_none()) return std::string(config.text(formatted("{}{}", prefix, kPatternKey)));
  std::string pattern;
  for (const Value kind : kinds.items()) {
    const auto* row = std::ranges::find(kLetters, kind.text(), [](auto one) { return one.first; });
    pattern += row != kLetters.end() ? row->second : '?';
  }
  return pattern;
}

/// Gives the layers that a key of any form but kKinds puts in its list.
Dims layers_by(const LayersKey& row, const Settings& config, int64_t layers) {
  const Value value = config.get(row.key);
  if (row.form == LayersKey::Form::kNumbers) return value.is_none() ? Dims() : value.dims();
  int64_t count = row.fallback;
  // A period may also be written out, as "LLLG".
  if (value.is(Value::Kind::kString)) {
    count = std::ssize(value.text());
  } else if (!value.is_none()) {
    count = config.is_set(row.key) ? config.required_count(row.key) : 0;
  }
  return layers_where(layers, [&](int64_t layer) {
    return row.form == LayersKey::Form::kFirst ? layer < count
                                               : count > 0 && (layer + 1) % count != 0;
  });
}

Dims list_in(const Settings& config, const ConfigKeys& keys, LayerList list, Architecture& model) {
  std::set<int64_t> numbers;
  for (const LayersKey& row : keys.layers) {
    if (row.list != list) continue;
    if (row.form != LayersKey::Form::kKinds) {
      const Dims own = layers_by(row, config, model.layers);
      numbers.insert(own.begin(), own.end());
    } else if (config.has(row.key)) {
      const std::span<const Value> kinds = config.get(row.key).items();
      const auto is_known = [&](Value kind) {
        return kind.is_string(row.listed_kind) || kind.is_string(row.other_kind);
      };
      if (std::ssize(kinds) < model.layers || !std::ranges::all_of(kinds, is_known)) {
        model.refused_settings.push_back(formatted("{} with these values", row.key));
        return {};
      }
      return layers_where(model.layers,
                          [&](int64_t layer) { return kinds[layer].is_string(row.listed_kind); });
    }
  }
  return layers_where(model.layers, [&](int64_t layer) { return numbers.contains(layer); });
}

void read_window(const Settings& config, const ConfigKeys& keys, Architecture& model) {
  if (!model.has(Feature::kLearnedPositions)) model.window = 0;
  if (!keys.window) return;
  // None means that there is no window, so only a key that is absent gets the default.
  model.window = config.document().root.find("sliding_window")
                     ? config.count("sliding_window").value_or(0)
                     : *keys.window;
  if (!are_windows_alike(config.get("sliding_windows"), *model.window))
    model.refused_settings.emplace_back("sliding_windows of several sizes");
  if (std::ranges::count(keys.layers, &Architecture::windowed_layers, &LayersKey::list) == 0)
    model.windowed_layers = layers_where(model.layers, [](int64_t) { return true; });
  if (!keys.rotates_only_in_windows || model.window == 0) return;
  model.unrotated_layers = layers_where(model.layers, [&](int64_t layer) {
    return !std::ranges::binary_search(model.windowed_layers, layer);
  });
}

Value value_for(const LayersKey& row, const Architecture& model, Arena& arena) {
  const Dims& list = model.*row.list;
  if (row.form == LayersKey::Form::kNumbers) return arena.integers(list);
  const Dims flags = layer_flags(list, model.layers);
  if (row.form == LayersKey::Form::kFirst)
    return arena.integer(std::ranges::find(flags, 0) - flags.begin());
  return arena.list(mapped(flags, [&](int64_t is_listed) {
    return arena.string(is_listed != 0 ? row.listed_kind : row.other_kind);
  }));
}

}  // namespace

void read_layer_keys(const Settings& config, const ConfigKeys& keys, Architecture& model) {
  if (model.has(Feature::kHybrid)) {
    model.pattern = pattern_in(config, "");
    model.mtp_pattern = pattern_in(config, "mtp_");
    if (model.pattern.empty()) throw damaged("{}: it has no {}", config.where(), kPatternKey);
    model.layers = std::ssize(model.pattern);
  }
  for (const LayersKey& row : keys.layers) model.*row.list = list_in(config, keys, row.list, model);
  read_window(config, keys, model);
}

void write_layer_keys(const Architecture& model, const ConfigKeys& keys, Arena& arena,
                      Value config) {
  if (model.has(Feature::kHybrid)) {
    arena.insert(config, kPatternKey, arena.string(model.pattern));
    if (model.mtp_layers > 0)
      arena.insert(config, formatted("mtp_{}", kPatternKey), arena.string(model.mtp_pattern));
  }
  for (const LayersKey& row : keys.layers) {
    if (&*std::ranges::find(keys.layers, row.list, &LayersKey::list) == &row)
      arena.insert(config, row.key, value_for(row, model, arena));
  }
  if (keys.window)
    arena.insert(config, "sliding_window",
                 model.window > 0 ? arena.integer(*model.window) : Value());
}

}  // namespace reshard
