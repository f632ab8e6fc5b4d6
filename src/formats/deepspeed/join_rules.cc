#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "formats/deepspeed/affine_map.h"
#include "formats/deepspeed/autotp.h"
#include "formats/deepspeed/fields.h"
#include "models/rules/builtin.h"

namespace reshard::deepspeed {
namespace {

/// The lists of patterns in universal_checkpoint_info, each with the cut that it stands for.
class RecordedCuts {
 public:
  RecordedCuts(Value info, bool is_autotp)
      : vocabulary_(info.get("vocabulary_parameter_patterns")) {
    // Copies that are meant to be averaged count as equal ones, and are refused if they are not.
    for (const char* key : {"tp_replicated_parameter_patterns", "parameter_to_average_patterns"})
      cuts_.emplace_back(Patterns(info.get(key)), Cut());
    cuts_.emplace_back(Patterns(info.get("parameter_with_2_sub_params_cat_dim_0")), Cut{0, {1, 1}});
    for (const Value entry : items_if_any(info.get("parameter_with_sub_params")))
      cuts_.emplace_back(Patterns(entry.at("patterns")),
                         is_autotp ? autotp_cut(entry) : fused_cut(entry));
    cuts_.emplace_back(Patterns(info.get("parameter_with_row_parallelism_patterns")),
                       Cut{.axis = 1, .may_be_uneven = true});
  }

  /// A parameter that no pattern matches is cut by its rows. A buffer then gets no rule.
  std::optional<Rule> rule_for(const std::string& name, bool is_parameter) const {
    if (const auto* listed = find(name))
      return listed->second ? std::optional(Rule{.cut = *listed->second}) : std::nullopt;
    // Before release 0.20, AutoTP lists a fused weight but not its bias, which is cut alike.
    if (name.ends_with(".bias")) {
      const auto* weight = find(name.substr(0, name.rfind('.')) + ".weight");
      if (weight != nullptr && !weight->second) return std::nullopt;
      if (weight != nullptr && weight->second->axis == 0) return Rule{.cut = *weight->second};
    }
    if (!is_parameter) return std::nullopt;
    return Rule{.cut = {.axis = 0, .may_be_uneven = true},
                .is_vocabulary = vocabulary_.match(name)};
  }

 private:
  /// The cut is unset if the entry does not tell enough.
  using Entry = std::pair<Patterns, std::optional<Cut>>;

  const Entry* find(const std::string& name) const {
    const auto listed =
        std::ranges::find_if(cuts_, [&](const Entry& entry) { return entry.first.match(name); });
    return listed == cuts_.end() ? nullptr : &*listed;
  }

  /// AutoTP's shape is a view of the weight, in which -1 stands for any length. On the axis that
  /// is cut, a plain number counts the sections. The axes before that one repeat them.
  static std::optional<Cut> autotp_cut(Value entry) {
    constexpr int64_t kMostSections = 1 << 12;
    const int64_t axis = entry.at("partition_dim").integer();
    const Value shape = entry.at("shape");
    const Value own = shape.at(axis);
    const bool cuts_columns = axis > 0 && axis + 1 == std::ssize(shape.items());
    const Dims sections = own.is_sequence() ? own.dims() : Dims{1};
    int64_t repeats = own.is_sequence() || own.integer() == -1 ? 1 : own.integer();
    for (int64_t outer = 0; !cuts_columns && outer < axis && repeats > 0; ++outer)
      repeats = checked_multiply(repeats, std::max<int64_t>(shape.at(outer).integer(), 0));
    if (sections.empty() || std::ranges::min(sections) < 1 || repeats < 1 ||
        repeats > kMostSections / std::ssize(sections))
      return std::nullopt;
    Cut cut{cuts_columns ? 1 : 0, {}};
    while (repeats-- > 0) cut.sections.insert(cut.sections.end(), sections.begin(), sections.end());
    return cut;
  }

  /// In Megatron-DeepSpeed's shape, a plain number is the length of a single section.
  static Cut fused_cut(Value entry) {
    const int64_t axis = entry.at("partition_dim").integer();
    const Value shape = entry.at("shape");
    const Value sections = shape.at(axis);
    Cut cut{axis, sections.is_sequence() ? sections.dims() : Dims{1}};
    if (cut.sections.empty() || std::ranges::min(cut.sections) < 1 || shape.items().size() > 2)
      throw Malformed("a shape in parameter_with_sub_params is not understood");
    return cut;
  }

  std::vector<Entry> cuts_;
  Patterns vocabulary_;
};

}  // namespace

std::vector<Rule> join_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  const Value info = universal_info_of(checkpoint).document().root;
  if (!info.find("tp_replicated_parameter_patterns"))
    return rules_by_megatron_modules(checkpoint, parameters);

  // The patterns know a tied layer only by its name in param_shapes.
  std::map<std::string, std::string> tied_names;
  std::set<int64_t> trained_layers;
  for (const Parameter& parameter : parameters) {
    if (const auto key = key_in_tied_module(parameter.optimizer_name))
      tied_names.emplace(*key, parameter.optimizer_name);
    if (const auto layer = pipeline_layer_of(parameter.optimizer_name))
      trained_layers.insert(*layer);
  }
  const AutoTp autotp(checkpoint, parameters);
  const RecordedCuts cuts(info, autotp.is_used());
  std::vector<Rule> rules;
  // The names of a tied weight share a rule, which keeps them tied.
  std::map<std::tuple<const void*, std::optional<size_t>, Dims, bool>, size_t> positions;
  for (const Parameter& parameter : parameters) {
    const std::optional<int64_t> layer = pipeline_layer_of(parameter.name);
    const auto tied = layer && !trained_layers.contains(*layer)
                          ? tied_names.find(parameter.name.substr(parameter.name.find('.') + 1))
                          : tied_names.end();
    const bool is_tied = tied != tied_names.end();
    const bool is_parameter = is_tied || parameter.kind == Parameter::Kind::kTrainable ||
                              parameter.kind == Parameter::Kind::kFrozen;
    const std::string name = autotp.listed_name(parameter);
    const std::optional<Rule> rule = cuts.rule_for(is_tied ? tied->second : name, is_parameter);
    const std::optional<AffineMap> map = autotp.recorded_map(parameter);
    if (!rule || (map ? !map->agrees_with(rule->cut) : autotp.hides_layout(parameter))) continue;
    const auto [position, is_new] =
        positions.try_emplace({parameter.weight ? parameter.weight->identity() : &parameter,
                               rule->cut.axis, rule->cut.sections, rule->is_vocabulary},
                              rules.size());
    if (is_new) rules.push_back(*rule);
    rules[position->second].patterns.push_back(as_glob(parameter.name));
  }
  return rules;
}

}  // namespace reshard::deepspeed
