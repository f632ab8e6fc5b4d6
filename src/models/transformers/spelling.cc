#include "models/transformers/spelling.h"

#include <algorithm>
#include <list>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "models/transformers/fusions.h"
#include "models/transformers/patterns.h"
#include "state/parameters.h"

namespace reshard::transformers {
namespace {

enum class Side : uint8_t { kLive, kFile };

/// A rename, or one of the names of a fusion. The latter has a pattern on only one side.
struct NameRule {
  Rename patterns;
  /// What a Spelling calls the rule. It is the same in every class that has the rule.
  std::string key;
  const Fusion* fusion = nullptr;
  /// The position of the name among those on its side of the fusion.
  size_t position = 0;

  std::string_view on(Side side) const {
    return side == Side::kLive ? patterns.live : patterns.file;
  }
  bool changes_nothing() const { return patterns.live == patterns.file; }
};

std::string key_of(const Rename& rule) { return formatted("{} {}", rule.live, rule.file); }

std::vector<NameRule> name_rules(std::span<const Rename> renames, std::span<const Fusion> fusions) {
  std::vector<NameRule> rules;
  for (const Fusion& fusion : fusions) {
    const std::string key = key_of({fusion.live[0], fusion.files[0]});
    for (size_t i = 0; i < fusion.live.size(); ++i)
      rules.push_back({{.live = fusion.live[i]}, key, &fusion, i});
    for (size_t i = 0; i < fusion.files.size(); ++i)
      rules.push_back({{.file = fusion.files[i]}, key, &fusion, i});
  }
  for (const Rename& rename : renames) rules.push_back({rename, key_of(rename)});
  return rules;
}

/// The rule that matches most of a name on one side. `length` is zero if none does.
struct RuleMatch {
  const NameRule* rule = nullptr;
  Match match;
  size_t length = 0;

  RuleMatch(std::span<const NameRule> rules, Side side, std::string_view name) {
    for (const NameRule& one : rules) {
      if (one.on(side).empty()) continue;
      std::optional<Match> found =
          (one.fusion != nullptr ? match_whole : match_start)(one.on(side), name);
      if (!found || name.size() - found->rest.size() <= length) continue;
      rule = &one;
      match = std::move(*found);
      length = name.size() - match.rest.size();
    }
  }

  bool is_telling() const { return rule != nullptr && !rule->changes_nothing(); }
  std::string name_on(Side side) const {
    return filled(rule->on(side), match.numbers).append(match.rest);
  }
};

/// The tensors that one fusion takes in one layer.
struct FusionGroup {
  const Fusion* fusion = nullptr;
  /// The numbers of the layer.
  std::vector<std::string> numbers;
  /// For each of the fusion's names on one side, the parameters by the numbers of the pieces.
  std::vector<std::map<int64_t, Parameter>> members;
  /// Where the results go: in the place of the first member.
  std::list<Parameter>::iterator place;
};

/// Applies one list of rules to the parameters in one scope.
class Pass {
 public:
  Pass(const Model& model, const Scope& scope, std::vector<NameRule> rules)
      : model_(model), scope_(scope), rules_(std::move(rules)) {}

  void to_live(std::vector<Parameter>& parameters, Spelling& spelling) {
    if (rules_.empty()) return;
    const bool is_mostly_as_in_files = votes_for_files(parameters) > 0;
    for (Parameter& parameter : parameters) {
      const RuleMatch live = match(Side::kLive, parameter);
      const RuleMatch file = match(Side::kFile, parameter);
      const bool is_file =
          file.length > live.length || (file.length == live.length && is_mostly_as_in_files);
      const RuleMatch& best = is_file ? file : live;
      if (best.is_telling()) spelling.saw(best.rule->key, is_file);
      take(parameter, is_file && best.rule != nullptr ? &best : nullptr, Side::kFile);
    }
    for (auto& [key, group] : groups_) {
      try {
        add_live(group);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kCancelled) throw;
        spelling.problems.push_back(error);
        put_back(group);
      }
    }
    parameters = results();
  }

  /// Returns the quantized tensors that had to keep their shapes.
  std::vector<std::string> to_files(std::vector<Parameter>& parameters, const Spelling& spelling,
                                    bool if_unlisted) {
    std::erase_if(rules_, [&](const NameRule& rule) {
      return !rule.changes_nothing() && !spelling.is_as_in_files(rule.key, if_unlisted);
    });
    if (rules_.empty()) return {};
    for (Parameter& parameter : parameters) {
      const RuleMatch live = match(Side::kLive, parameter);
      // A name that matches better as one in files could not be made live, and has to stay.
      const bool is_live =
          live.rule != nullptr && live.length >= match(Side::kFile, parameter).length;
      take(parameter, is_live ? &live : nullptr, Side::kLive);
    }
    for (auto& [key, group] : groups_) reading(model_.where(), [&] { add_files(group); });
    parameters = results();
    return kept_;
  }

 private:
  RuleMatch match(Side side, const Parameter& parameter) const {
    return {rules_, side, parameter.weight ? scope_.inner(parameter.name).value_or("") : ""};
  }

  /// A name that fits both sides equally well is taken to be spelled as most others are.
  int64_t votes_for_files(std::span<const Parameter> parameters) const {
    std::map<const NameRule*, int> votes;
    for (const Parameter& parameter : parameters) {
      const RuleMatch live = match(Side::kLive, parameter);
      const RuleMatch file = match(Side::kFile, parameter);
      if (file.length > live.length && file.is_telling()) votes[file.rule] = 1;
      if (live.length > file.length && live.is_telling()) votes[live.rule] = -1;
    }
    int64_t total = 0;
    for (const auto& [rule, vote] : votes) total += vote;
    return total;
  }

  /// Moves a parameter to the results or to its group. `by` is its rule, if it is to change.
  void take(Parameter& parameter, const RuleMatch* by, Side from) {
    const Fusion* fusion = by != nullptr ? by->rule->fusion : nullptr;
    if (fusion == nullptr) {
      const Side to = from == Side::kLive ? Side::kFile : Side::kLive;
      if (by != nullptr) parameter.name = scope_.prefix + by->name_on(to);
      results_.push_back(std::move(parameter));
      return;
    }
    std::vector<std::string> numbers(by->match.numbers.begin(), by->match.numbers.end());
    int64_t piece = 0;
    if (from == Side::kFile && has_numbered_pieces(*fusion)) {
      piece = parse_count(numbers.back()).value_or(INT64_MAX);
      numbers.pop_back();
    }
    const auto [entry, is_new] = groups_.try_emplace({by->rule->key, numbers});
    FusionGroup& group = entry->second;
    if (is_new) {
      group = {fusion, numbers, {}, results_.emplace(results_.end())};
      group.members.resize((from == Side::kLive ? fusion->live : fusion->files).size());
    }
    // "experts.01" and "experts.1" are different tensors with one number.
    if (!group.members[by->rule->position].try_emplace(piece, std::move(parameter)).second)
      results_.push_back(parameter);  // NOLINT(bugprone-use-after-move): it was not moved.
  }

  std::string name_of(const FusionGroup& group, std::string_view pattern, size_t piece = 0) const {
    Texts numbers(group.numbers.begin(), group.numbers.end());
    const std::string last = std::to_string(piece);
    numbers.emplace_back(last);
    return scope_.prefix + filled(pattern, numbers);
  }

  /// The members of a group, which must all be there.
  FileParts members_of(const FusionGroup& group, const Texts& patterns) const {
    size_t pieces = 1;
    for (const auto& members : group.members) pieces = std::max(pieces, members.size());
    FileParts parts(patterns.size());
    for (size_t i = 0; i < patterns.size(); ++i) {
      for (size_t piece = 0; piece < pieces; ++piece) {
        const auto found = group.members[i].find(static_cast<int64_t>(piece));
        if (found == group.members[i].end())
          throw Malformed("'{}' is missing", name_of(group, patterns[i], piece));
        parts[i].push_back(found->second);
      }
    }
    return parts;
  }

  /// One parameter can have only one step, and only one kind of state.
  void require_alike_state(const FileParts& parts) const {
    const Parameter& first = parts[0][0];
    for (const std::vector<Parameter>& pieces : parts) {
      for (const Parameter& piece : pieces) {
        const auto fits = [&](const NamedTensor& slot) {
          const std::optional<Tensor> own = find_slot(piece, slot.name);
          return own && (slot.tensor.rank() == 0 ? are_identical(*own, slot.tensor)
                                                 : own->shape() == shape_of(piece));
        };
        if (piece.slots.size() == first.slots.size() && std::ranges::all_of(first.slots, fits) &&
            piece.master.has_value() == first.master.has_value())
          continue;
        throw unsupported(
            "{}: the optimizer's state of '{}' cannot be rearranged together with that of '{}'",
            model_.where(), piece.name, first.name)
            .with_hint(message("pass {}", option::kOptimizer(false)));
      }
    }
  }

  /// The scales of quantized weights would have to be rearranged too, in each quantizer's own way.
  bool is_quantized(const FusionGroup& group) const {
    const auto holds_codes = [](const auto& member) {
      const Tensor& weight = member.second.weight.value();
      return !is_floating(weight.dtype()) || width_of(weight.dtype()) == 1 ||
             (weight.rank() == 2 && weight.shape()[1] == 1);
    };
    // A layer may also be quantized in part, and then has other names for some members.
    return model_.config().has("quantization_config") &&
           std::ranges::any_of(group.members, [&](const auto& members) {
             return members.empty() || std::ranges::any_of(members, holds_codes) ||
                    members.rbegin()->first >= std::ssize(members);
           });
  }

  void add_live(FusionGroup& group) {
    const Fusion& fusion = *group.fusion;
    std::vector<Parameter> live = reading(model_.where(), [&] {
      if (is_quantized(group))
        throw unsupported("{}: '{}' is quantized, and cannot be rearranged", model_.where(),
                          name_of(group, fusion.files[0]));
      const FileParts files = members_of(group, fusion.files);
      require_alike_state(files);
      return fused(model_, scope_, fusion, files);
    });
    for (size_t i = 0; i < live.size(); ++i) {
      live[i].name = name_of(group, fusion.live[i]);
      results_.insert(group.place, std::move(live[i]));
    }
    results_.erase(group.place);
  }

  void add_files(FusionGroup& group) {
    if (is_quantized(group)) {
      kept_.push_back(name_of(group, group.fusion->live[0]));
      return put_back(group);
    }
    const Fusion& fusion = *group.fusion;
    const FileParts live = members_of(group, fusion.live);
    require_alike_state(live);
    FileParts files =
        unfused(model_, scope_, fusion, mapped(live, [](const auto& pieces) { return pieces[0]; }));
    for (size_t piece = 0; piece < files[0].size(); ++piece) {
      for (size_t i = 0; i < files.size(); ++i) {
        files[i][piece].name = name_of(group, fusion.files[i], piece);
        results_.insert(group.place, std::move(files[i][piece]));
      }
    }
    results_.erase(group.place);
  }

  void put_back(FusionGroup& group) {
    for (auto& members : group.members) {
      for (auto& [piece, parameter] : members) results_.insert(group.place, std::move(parameter));
    }
    results_.erase(group.place);
  }

  std::vector<Parameter> results() {
    return {std::make_move_iterator(results_.begin()), std::make_move_iterator(results_.end())};
  }

  const Model& model_;
  const Scope& scope_;
  std::vector<NameRule> rules_;
  std::list<Parameter> results_;
  std::vector<std::string> kept_;
  std::map<std::pair<std::string, std::vector<std::string>>, FusionGroup> groups_;
};

/// Whether a name belongs to the base model, if that lacks its prefix.
bool is_of_bare_base(const Model& model, const std::string& name) {
  const std::string_view module = std::string_view(name).substr(0, name.find('.'));
  const auto is_in_module = [&](std::string_view path) { return is_within(path, module); };
  return !name.empty() && std::ranges::none_of(model.facts().outline, is_in_module) &&
         !model.never_loads(name);
}

/// Some published files, such as GPT-2's, hold only the base model. transformers then adds the path
/// that the base has below a head.
void add_base_prefix(const Model& model, std::vector<Parameter>& parameters, Spelling& spelling) {
  const std::string_view base = model.facts().base;
  int64_t votes = 0;
  for (const Parameter& one : parameters) {
    if (is_within(one.name, base)) {
      --votes;
    } else if (model.outlines(formatted("{}.{}", base, one.name)) &&
               is_of_bare_base(model, one.name)) {
      ++votes;
    }
  }
  if (votes <= 0) return;
  spelling.saw(Spelling::kWithoutBasePrefix, true);
  for (Parameter& one : parameters) {
    if (is_of_bare_base(model, one.name)) one.name = formatted("{}.{}", base, one.name);
  }
}

void replace_ending(Parameter& parameter, std::string_view old, std::string_view by) {
  parameter.name.replace(parameter.name.size() - old.size(), old.size(), by);
}

void renew_endings(const Scope& scope, std::vector<Parameter>& parameters, Spelling& spelling) {
  for (const Rename& ending : scope.facts.old_endings) {
    for (Parameter& one : parameters) {
      if (!scope.inner(one.name) || !ends_in_component(one.name, ending.file)) continue;
      spelling.saw(key_of(ending), true);
      replace_ending(one, ending.file, ending.live);
    }
  }
}

void restore_endings(const Scope& scope, std::vector<Parameter>& parameters,
                     const Spelling& spelling) {
  for (const Rename& ending : scope.facts.old_endings) {
    if (!spelling.is_as_in_files(key_of(ending))) continue;
    for (Parameter& one : parameters) {
      if (scope.inner(one.name) && ends_in_component(one.name, ending.live))
        replace_ending(one, ending.live, ending.file);
    }
  }
}

/// The stacks that files may hold transposed, each with its row of the table.
std::vector<std::pair<Parameter*, const TransposedStack*>> stacks_in(
    const Scope& scope, std::vector<Parameter>& parameters) {
  std::vector<std::pair<Parameter*, const TransposedStack*>> stacks;
  for (const TransposedStack& stack : scope.facts.transposed) {
    for (Parameter& one : parameters) {
      if (one.weight && one.weight->rank() == 3 &&
          match_whole(stack.name, scope.inner(one.name).value_or("")))
        stacks.emplace_back(&one, &stack);
    }
  }
  return stacks;
}

/// Only its shape tells whether a stack is transposed. Beside transposed stacks, transformers takes
/// a square one to be live and vLLM does not, so such a model is left as it is.
void turn_stacks_live(const Model& model, const Scope& scope, std::vector<Parameter>& parameters,
                      Spelling& spelling) {
  auto stacks = stacks_in(scope, parameters);
  const auto square = std::ranges::find_if(
      stacks, [](const auto& one) { return shape_of(*one.first)[1] == shape_of(*one.first)[2]; });
  for (const auto& [parameter, stack] : stacks) {
    const Dims shape = shape_of(*parameter);
    const std::optional<int64_t> size = model.number(scope, stack->setting);
    if (shape[stack->axis] == size || shape[3 - stack->axis] != size) continue;
    if (square != stacks.end()) {
      spelling.problems.push_back(ambiguous(
          "{}: '{}' is transposed, and the shape of '{}' does not tell whether that is too",
          model.where(), parameter->name, square->first->name));
      return;
    }
    spelling.saw(stack->name, true);
    *parameter = reading(model.where(), [&] { return with_axes_swapped(*parameter, 1, 2); });
  }
}

void turn_stacks_back(const Model& model, const Scope& scope, std::vector<Parameter>& parameters,
                      const Spelling& spelling) {
  for (const auto& [parameter, stack] : stacks_in(scope, parameters)) {
    if (spelling.is_as_in_files(stack->name))
      *parameter = reading(model.where(), [&] { return with_axes_swapped(*parameter, 1, 2); });
  }
}

}  // namespace

void Spelling::saw(std::string_view rule, bool is_as_in_files) {
  set(rule, is_as_in_files || this->is_as_in_files(rule));
}

void Spelling::set(std::string_view rule, bool is_as_in_files) {
  rules_.insert_or_assign(std::string(rule), is_as_in_files);
}

bool Spelling::is_as_in_files(std::string_view rule, bool if_unlisted) const {
  const auto found = rules_.find(rule);
  return found == rules_.end() ? if_unlisted : found->second;
}

bool Spelling::is_live() const { return without_live_rules().rules_.empty(); }

void Spelling::merge(const Spelling& other) {
  for (const auto& [rule, is_as_in_files] : other.rules_) saw(rule, is_as_in_files);
}

Spelling Spelling::without_live_rules() const {
  Spelling result = *this;
  std::erase_if(result.rules_, [](const auto& rule) { return !rule.second; });
  return result;
}

Spelling to_live(const Model& model, std::vector<Parameter>& parameters, bool adds_base_prefix) {
  Spelling spelling;
  for (const Scope& scope : model.scopes()) {
    const ClassFacts& facts = scope.facts;
    Pass(model, scope, name_rules(facts.aliases, {})).to_live(parameters, spelling);
    Pass(model, scope, name_rules(facts.renames, facts.fusions)).to_live(parameters, spelling);
    if (scope.prefix.empty() && adds_base_prefix) add_base_prefix(model, parameters, spelling);
  }
  for (const Scope& scope : model.scopes()) {
    renew_endings(scope, parameters, spelling);
    turn_stacks_live(model, scope, parameters, spelling);
  }
  return spelling;
}

std::vector<std::string> to_files(const Model& model, std::vector<Parameter>& parameters,
                                  const Spelling& spelling) {
  for (const Scope& scope : model.scopes()) {
    restore_endings(scope, parameters, spelling);
    turn_stacks_back(model, scope, parameters, spelling);
  }
  std::vector<std::string> kept;
  const std::string_view base = model.facts().base;
  for (auto scope = model.scopes().rbegin(); scope != model.scopes().rend(); ++scope) {
    const ClassFacts& facts = scope->facts;
    if (scope->prefix.empty() && spelling.is_as_in_files(Spelling::kWithoutBasePrefix)) {
      for (Parameter& one : parameters) {
        if (is_within(one.name, base)) one.name.erase(0, base.size() + 1);
      }
    }
    append(kept, Pass(model, *scope, name_rules(facts.renames, facts.fusions))
                     .to_files(parameters, spelling, /*if_unlisted=*/true));
    Pass(model, *scope, name_rules(facts.aliases, {}))
        .to_files(parameters, spelling, /*if_unlisted=*/false);
  }
  return kept;
}

}  // namespace reshard::transformers
