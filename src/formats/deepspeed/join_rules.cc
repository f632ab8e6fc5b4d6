#include "formats/deepspeed/join_rules.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>

#include "core/text.h"
#include "formats/deepspeed/fields.h"
#include "models/rules/builtin.h"

namespace reshard::deepspeed {
namespace {

/// A list of Python regular expressions, which match at the start of a name.
class Patterns {
 public:
  explicit Patterns(Value list) {
    constexpr size_t kLongestPattern = 1024;
    for (const Value pattern : list.is_none() ? std::span<const Value>() : list.items()) {
      const std::string text(pattern.text());
      try {
        if (text.size() > kLongestPattern)
          throw std::regex_error(std::regex_constants::error_complexity);
        patterns_.emplace_back(text, kSyntax);
      } catch (const std::regex_error&) {
        throw Malformed("the pattern '{}' in universal_checkpoint_info is not understood", text);
      }
    }
  }

  bool match(const std::string& name) const {
    return std::ranges::any_of(patterns_, [&](const std::regex& pattern) {
      return std::regex_search(name, pattern, std::regex_constants::match_continuous);
    });
  }

 private:
#ifdef __GLIBCXX__
  // Without backtracking, no pattern from a file can take for ever.
  static constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
  static constexpr auto kSyntax = std::regex::ECMAScript;
#endif
  std::vector<std::regex> patterns_;
};

class RecordedCuts {
 public:
  explicit RecordedCuts(Value info) : vocabulary_(info.get("vocabulary_parameter_patterns")) {
    // Copies that are meant to be averaged count as equal ones, and are refused if they are not.
    for (const char* key : {"tp_replicated_parameter_patterns", "parameter_to_average_patterns"})
      cuts_.emplace_back(Patterns(info.get(key)), Cut());
    cuts_.emplace_back(Patterns(info.get("parameter_with_2_sub_params_cat_dim_0")), Cut{0, {1, 1}});
    const Value fused = info.get("parameter_with_sub_params");
    for (const Value entry : fused.is_none() ? std::span<const Value>() : fused.items())
      cuts_.emplace_back(Patterns(entry.at("patterns")), fused_cut(entry));
    cuts_.emplace_back(Patterns(info.get("parameter_with_row_parallelism_patterns")),
                       Cut{.axis = 1, .may_be_uneven = true});
  }

  /// What no pattern matches is cut by its rows, if it is a parameter at all.
  std::optional<Rule> rule_for(const std::string& name, bool is_parameter) const {
    const auto listed =
        std::ranges::find_if(cuts_, [&](const auto& entry) { return entry.first.match(name); });
    if (listed != cuts_.end()) return Rule{.cut = listed->second};
    if (!is_parameter) return std::nullopt;
    return Rule{.cut = {.axis = 0, .may_be_uneven = true},
                .is_vocabulary = vocabulary_.match(name)};
  }

 private:
  static Cut fused_cut(Value entry) {
    const int64_t axis = entry.at("partition_dim").integer();
    const Value shape = entry.at("shape");
    const Value sections = shape.at(axis);
    const auto is_plain = [](Value length) { return !length.is_sequence(); };
    Cut cut{axis, is_plain(sections) ? Dims{1} : sections.dims()};
    if (cut.sections.empty() || std::ranges::min(cut.sections) < 1 || shape.items().size() > 2)
      throw Malformed("a shape in parameter_with_sub_params is not understood");
    return cut;
  }

  std::vector<std::pair<Patterns, Cut>> cuts_;
  Patterns vocabulary_;
};

}  // namespace

std::vector<Rule> join_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  const Value info = template_of(checkpoint, kModelTemplate).get("universal_checkpoint_info");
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
  const RecordedCuts cuts(info);
  std::vector<Rule> rules;
  for (const Parameter& parameter : parameters) {
    const std::optional<int64_t> layer = pipeline_layer_of(parameter.name);
    const auto tied = layer && !trained_layers.contains(*layer)
                          ? tied_names.find(parameter.name.substr(parameter.name.find('.') + 1))
                          : tied_names.end();
    const bool is_tied = tied != tied_names.end();
    const bool is_parameter = is_tied || parameter.kind == Parameter::Kind::kTrainable ||
                              parameter.kind == Parameter::Kind::kFrozen;
    const std::string& own_name =
        parameter.optimizer_name.empty() ? parameter.name : parameter.optimizer_name;
    if (std::optional<Rule> rule = cuts.rule_for(is_tied ? tied->second : own_name, is_parameter)) {
      rule->patterns = {as_glob(parameter.name)};
      rules.push_back(std::move(*rule));
    }
  }
  return rules;
}

}  // namespace reshard::deepspeed
