#include "state/optimizer_tree.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "engine/read/gather.h"

namespace reshard {
namespace {

using Kind = Value::Kind;

constexpr std::string_view kState = "state";
constexpr std::string_view kGroups = "param_groups";

bool is_section(const Key& key, std::string_view section) {
  return key.text.starts_with(section) &&
         (key.text.size() == section.size() || key.text[section.size()] == '.');
}

/// "state.a.weight.exp_avg" gives "a.weight" and "exp_avg".
std::pair<std::string, std::string> split_flat_key(std::string_view key) {
  const size_t first_dot = key.find('.');
  const size_t last_dot = key.rfind('.');
  if (first_dot == last_dot) throw Malformed("the optimizer's key '{}' names no parameter", key);
  return {std::string(key.substr(first_dot + 1, last_dot - first_dot - 1)),
          std::string(key.substr(last_dot + 1))};
}

template <typename Number>
Tensor scalar(DType dtype, Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  return Tensor::literal(dtype, {}, {bytes.begin(), bytes.end()});
}

/// The tensor for a leaf of a parameter's state. Unset for None and for an empty dict.
std::optional<Tensor> slot_tensor(const Leaf& leaf) {
  if (const Tensor* tensor = leaf.tensor()) return *tensor;
  const Document document = leaf.value();
  const Value value = document.root;
  if (std::optional<Tensor> number = scalar_of(value)) return number;
  if (value.is_none() || (value.is_mapping() && value.pairs().empty())) return std::nullopt;
  return Tensor::unreadable(
      DType::kBits8, {},
      unsupported("the optimizer's '{}' is {}, not a tensor", dotted(leaf.path), value.describe())
          .with_cause(Cause::kUnreadableTensor));
}

class OptimizerParser {
 public:
  explicit OptimizerParser(size_t depth) : depth_(depth) {}

  SavedOptimizer parse(std::span<const Leaf> leaves) && {
    StateDict nested_groups;
    for (const Leaf& leaf : leaves) {
      const Key& key = leaf.path[depth_];
      if (is_section(key, kState)) {
        add_slot(leaf);
      } else if (key.text == kGroups) {
        nested_groups.push_back(leaf);
      } else {
        auto [parameter, setting] = split_flat_key(key.text);
        if (!flat_settings_.contains(parameter)) flat_order_.push_back(parameter);
        Leaf& own = flat_settings_[parameter].emplace_back(leaf);
        own.path[depth_].text = std::move(setting);
      }
    }
    if (!nested_groups.empty()) {
      for (const Value group : tree_of(nested_groups, depth_ + 1).items()) add_group(group);
    }
    group_by_settings();
    for (SavedOptimizer::State& state : result_.states) {
      const auto name = names_by_position_.find(state.parameter);
      if (name != names_by_position_.end()) state.parameter = name->second;
    }
    result_.optimizer.has_names = has_names();
    result_.optimizer.is_flattened = !flat_order_.empty();
    result_.optimizer.has_item_per_setting =
        !nested_groups.empty() && nested_groups[0].path.size() > depth_ + 1;
    result_.optimizer.was_saved_by_name =
        result_.optimizer.has_names && flat_order_.empty() && names_by_position_.empty();
    return std::move(result_);
  }

 private:
  void add_slot(const Leaf& leaf) {
    const std::optional<Tensor> tensor = slot_tensor(leaf);
    if (!tensor) return;
    std::string parameter;
    std::string slot;
    if (leaf.path[depth_].text != kState) {
      std::tie(parameter, slot) = split_flat_key(dotted(leaf.path, depth_));
    } else if (leaf.path.size() > depth_ + 1) {
      parameter = leaf.path[depth_ + 1].text;
      slot = leaf.path.size() > depth_ + 2 ? dotted(leaf.path, depth_ + 2) : "value";
    } else {
      throw Malformed("the optimizer's state is not a dict of tensors");
    }
    const auto [position, is_new] = positions_.emplace(parameter, result_.states.size());
    if (is_new) result_.states.push_back({std::move(parameter), {}});
    result_.states[position->second].slots.push_back({std::move(slot), *tensor});
  }

  /// Rebuilds the settings of groups. A setting that is a tensor, as a learning rate may be,
  /// becomes a plain number or a list of numbers.
  Value tree_of(std::span<const Leaf> leaves, size_t skipped_keys) {
    return unflatten(leaves, skipped_keys, *arena_, [&](const Tensor& tensor, const KeyPath&) {
      const Value numbers = arena_->list();
      for (const double number : read_numbers(tensor))
        arena_->append(numbers, arena_->real(number));
      return tensor.numel() == 1 ? numbers.at(0) : numbers;
    });
  }

  void add_group(Value saved) {
    const Value settings = arena_->dict();
    for (const auto& [key, value] : saved.pairs()) {
      if (!key.is_string("params") && !key.is_string("param_names"))
        arena_->insert(settings, key, value);
    }
    OptimizerGroup group{.settings = {arena_, settings}};
    // An optimizer that was given named parameters records the names beside the positions.
    const Value names = saved.get("param_names");
    for (const Value member : saved.at("params").items()) {
      std::string name =
          member.is(Kind::kInteger) ? std::to_string(member.integer()) : std::string(member.text());
      if (member.is(Kind::kInteger) && !names.is_none()) {
        name = names_by_position_[name] = names.at(group.members.size()).text();
      }
      group.members.push_back(std::move(name));
    }
    result_.optimizer.groups.push_back(std::move(group));
  }

  /// The flat spelling repeats a group's settings for each of its parameters.
  void group_by_settings() {
    std::vector<OptimizerGroup>& groups = result_.optimizer.groups;
    std::map<std::string, size_t> positions;
    for (const std::string& parameter : flat_order_) {
      const Value settings = tree_of(flat_settings_.at(parameter), depth_);
      const auto [position, is_new] = positions.emplace(pickle(settings), groups.size());
      if (is_new) groups.push_back({.settings = {arena_, settings}});
      groups[position->second].members.push_back(parameter);
    }
  }

  bool has_names() const {
    auto names = mapped(result_.states, &SavedOptimizer::State::parameter);
    for (const OptimizerGroup& group : result_.optimizer.groups) {
      names.insert(names.end(), group.members.begin(), group.members.end());
    }
    return names.empty() || !std::ranges::all_of(names, [](const auto& name) {
             return parse_count(name).has_value();
           });
  }

  size_t depth_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  SavedOptimizer result_;
  std::unordered_map<std::string, size_t> positions_;
  std::unordered_map<std::string, std::string> names_by_position_;
  std::vector<std::string> flat_order_;
  std::unordered_map<std::string, StateDict> flat_settings_;
};

}  // namespace

std::optional<Tensor> scalar_of(Value value) {
  if (value.is(Kind::kInteger)) return scalar(DType::kInt64, value.integer());
  if (value.is(Kind::kFloat)) return scalar(DType::kFloat64, value.real());
  if (value.is(Kind::kBool)) return scalar(DType::kBool, value.boolean());
  return std::nullopt;
}

std::vector<KeyPath> find_optimizers(std::span<const Leaf> leaves) {
  std::vector<KeyPath> roots;
  for (const Leaf& leaf : leaves) {
    for (auto key = leaf.path.begin(); key != leaf.path.end(); ++key) {
      const bool follows_its_name =
          key != leaf.path.begin() && contains(lowercase(std::prev(key)->text), "optim");
      if (!is_section(*key, kGroups) && !(follows_its_name && is_section(*key, kState))) continue;
      KeyPath root(leaf.path.begin(), key);
      if (std::ranges::find(roots, root) == roots.end()) roots.push_back(std::move(root));
      break;
    }
  }
  return roots;
}

StateDict extract_optimizer(StateDict& leaves, const KeyPath& root) {
  const auto own = std::ranges::stable_partition(leaves, [&](const Leaf& leaf) {
    return leaf.path.size() <= root.size() ||
           !std::equal(root.begin(), root.end(), leaf.path.begin()) ||
           !(is_section(leaf.path[root.size()], kState) ||
             is_section(leaf.path[root.size()], kGroups));
  });
  StateDict extracted(std::move_iterator(own.begin()), std::move_iterator(own.end()));
  leaves.erase(own.begin(), own.end());
  return extracted;
}

void drop_groups_if_named(StateDict& leaves, size_t depth) {
  const auto is_by_position = [&](const Leaf& leaf) {
    return leaf.path[depth].text == kState && leaf.path.size() > depth + 1 &&
           parse_count(leaf.path[depth + 1].text);
  };
  if (std::ranges::any_of(leaves, is_by_position)) return;
  std::erase_if(leaves, [&](const Leaf& leaf) { return is_section(leaf.path[depth], kGroups); });
}

SavedOptimizer parse_optimizer(std::span<const Leaf> leaves, size_t depth) {
  return OptimizerParser(depth).parse(leaves);
}

std::optional<Document> shared_settings(const Document& one, const Document& other, Value of_job) {
  const auto arena = std::make_shared<Arena>();
  Value shared = arena->retain(one);
  for (const Value settings : {one.root, other.root}) {
    for (const auto& [key, value] : settings.fields()) {
      if (pickle(one.root.get(key.text())) == pickle(other.root.get(key.text()))) continue;
      if (of_job.fields().empty() || of_job.find(key.text())) return std::nullopt;
      shared = arena->without(shared, key.text());
    }
  }
  return Document{arena, shared};
}

}  // namespace reshard
