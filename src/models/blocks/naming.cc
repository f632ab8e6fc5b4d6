#include "models/blocks/naming.h"

#include <numeric>
#include <ranges>
#include <set>

#include "base/text.h"
#include "models/blocks/fusion.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// Gives the start of `name` that a wildcard of a NameMap stands for.
std::string_view matched_by(char wildcard, std::string_view name) {
  if (wildcard == '*') return name;
  if (wildcard == '#') return name.substr(0, name.find_first_not_of("0123456789"));
  return name.starts_with("weight") ? "weight" : name.starts_with("bias") ? "bias" : "";
}

bool is_wildcard(char letter) { return letter == '#' || letter == '@' || letter == '*'; }

std::optional<std::string> rewritten(std::string_view name, std::string_view from,
                                     std::string_view to) {
  std::vector<std::pair<char, std::string_view>> matches;
  for (const char letter : from) {
    const std::string_view part =
        is_wildcard(letter) ? matched_by(letter, name) : name.substr(0, 1);
    if (part.empty() || (!is_wildcard(letter) && part[0] != letter)) return std::nullopt;
    if (is_wildcard(letter)) matches.emplace_back(letter, part);
    name.remove_prefix(part.size());
  }
  if (!name.empty()) return std::nullopt;
  std::string result(to);
  for (const auto& [wildcard, part] : matches) result = replaced(result, {&wildcard, 1}, part);
  return result;
}

/// The rows of the first projection in the table of blocks that has this name.
Length rows_of(std::string_view member) {
  for (const Block& block : all_blocks()) {
    for (const Module& module : block.modules) {
      for (const Projection& projection : module.projections) {
        if (projection.name == formatted("{}.@", member)) return projection.rows;
      }
    }
  }
  throw std::logic_error(formatted("no block has a {}", member));
}

Fusion fusion_for(const FusedModule& row, const Architecture& model) {
  Fusion fusion{.module = row.name,
                .groups = row.groups != nullptr ? model.*row.groups : 1,
                .has_member_axis = row.has_member_axis};
  const std::vector<Length> lengths = mapped(row.members, rows_of);
  // Members of one length need no sizes, which only their tensors may show.
  const bool are_alike = std::ranges::count(lengths, lengths[0]) == std::ssize(lengths);
  int64_t unit = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    const int64_t rows = are_alike ? fusion.groups : lengths[i].in(model);
    if (rows == 0 || fusion.groups == 0 || rows % fusion.groups != 0 ||
        (row.groups == &Architecture::query_groups && model.heads % fusion.groups != 0)) {
      throw damaged("{}: its heads cannot form {} groups of {}", model.source, fusion.groups,
                    row.members[i]);
    }
    fusion.members.push_back({row.members[i], rows});
    unit = std::gcd(unit, rows);
  }
  for (Fusion::Member& member : fusion.members) member.share /= unit;
  return fusion;
}

enum class Way : uint8_t { kToCommon, kFromCommon };

/// Makes the changes to single tensors, under their common names.
void rearrange(const Naming& naming, Way way, const Architecture& model, Parameter& parameter) {
  const std::string& name = parameter.name;
  const Dims shape = shape_of(parameter);
  const bool is_query = contains(name, ".q_proj.");
  if (naming.has_rotary_pairs && (is_query || contains(name, ".k_proj."))) {
    Dims axes{is_query ? model.heads : model.query_groups, model.head_size / 2, 2};
    if (way == Way::kFromCommon) std::swap(axes[1], axes[2]);
    parameter = with_rows_permuted(parameter, axes, {0, 2, 1});
  } else if (naming.has_hidden_state_first && name.ends_with(".eh_proj.weight") &&
             shape.size() == 2) {
    parameter = transformed(parameter, [half = shape[1] / 2, all = shape[1]](const Tensor& one) {
      return Tensor::concatenate(
          std::array{one.narrow(1, half, all - half), one.narrow(1, 0, half)}, 1);
    });
  } else if (naming.has_expert_bias_row && name.ends_with(".e_score_correction_bias")) {
    const Dims other = way == Way::kToCommon ? Dims{numel_of(shape)} : Dims{1, numel_of(shape)};
    parameter = transformed(parameter, [&](const Tensor& one) { return one.reshape(other); });
  }
}

void transpose_layers(std::vector<Parameter>& parameters) {
  for (Parameter& parameter : parameters) {
    if (parameter.name.starts_with(kLayerStack) && shape_of(parameter).size() == 2)
      parameter = transformed(parameter, [](const Tensor& one) { return one.permute({1, 0}); });
  }
}

/// Turns stacks of [inputs, outputs] around. A square one follows the others.
void untranspose_stacks(std::vector<Parameter>& parameters, int64_t hidden_size) {
  const auto is_stack = [](const Parameter& one) {
    return contains(one.name, ".mlp.experts.") && shape_of(one).size() == 3;
  };
  const auto is_turned = [&](const Parameter& one) {
    return is_stack(one) && shape_of(one)[one.name.ends_with("down_proj") ? 1 : 2] != hidden_size;
  };
  if (std::ranges::none_of(parameters, is_turned)) return;
  for (Parameter& one : parameters) {
    if (is_stack(one))
      one = transformed(one, [](const Tensor& all) { return all.permute({0, 2, 1}); });
  }
}

std::optional<std::string> common_name_of(const Naming& naming, const std::string& name,
                                          int64_t layers) {
  if (std::optional<std::string> whole = naming.names.forward(name)) return whole;
  std::optional<InStack> own = in_stack(naming.layers, name);
  bool is_mtp = own && naming.mtp_layers.empty() && own->layer >= layers;
  if (is_mtp) own->layer -= layers;
  if (!own && !naming.mtp_layers.empty()) {
    own = in_stack(naming.mtp_layers, name);
    is_mtp = true;
  }
  if (!own) return std::nullopt;
  const std::optional<std::string> rest = naming.in_layers.forward(own->rest);
  if (!rest && naming.lists_all_names) return std::nullopt;
  return formatted("{}{}.{}", is_mtp ? kMtpStack : kLayerStack, own->layer,
                   rest ? *rest : own->rest);
}

std::optional<std::string> own_name_of(const Naming& naming, const std::string& name,
                                       int64_t layers) {
  if (std::optional<std::string> whole = naming.names.backward(name)) return whole;
  std::string_view stack = naming.layers;
  std::optional<InStack> common = in_stack(kLayerStack, name);
  if (const std::optional<InStack> step = in_stack(kMtpStack, name)) {
    common = {step->layer + (naming.mtp_layers.empty() ? layers : 0), step->rest};
    if (!naming.mtp_layers.empty()) stack = naming.mtp_layers;
  }
  if (!common) return std::nullopt;
  return formatted("{}{}.{}", stack, common->layer,
                   naming.in_layers.backward(common->rest).value_or(std::string(common->rest)));
}

/// A hybrid may have one name for the norm of any kind of layer. This tells those of MLPs apart.
void name_norms_of_mlps(std::vector<Parameter>& parameters) {
  std::set<int64_t> with_mlp;
  for (const Parameter& parameter : parameters) {
    const std::optional<InStack> own = in_stack(kLayerStack, parameter.name);
    if (own && own->rest.starts_with("mlp.")) with_mlp.insert(own->layer);
  }
  for (Parameter& parameter : parameters) {
    const std::optional<InStack> own = in_stack(kLayerStack, parameter.name);
    if (own && with_mlp.contains(own->layer))
      parameter.name = replaced(parameter.name, ".input_layernorm.", ".post_attention_layernorm.");
  }
}

}  // namespace

void Naming::to_common(std::vector<Parameter>& parameters, const Architecture& model) const {
  for (Parameter& parameter : parameters) {
    const std::string& name = parameter.name;
    const std::string_view missing = name.starts_with(optional_prefix) ? "" : optional_prefix;
    parameter.name =
        common_name_of(*this, std::string(missing) + name, model.layers).value_or(name);
  }
  if (model.has(Feature::kHybrid)) name_norms_of_mlps(parameters);
  if (is_transposed) transpose_layers(parameters);
  if (may_transpose_stacks) untranspose_stacks(parameters, model.hidden_size);
  for (const ExpertStack& stack : stacks) stack.take_apart(parameters);
  for (const FusedModule& row : fusions) fusion_for(row, model).take_apart(parameters);
  for (Parameter& parameter : parameters) rearrange(*this, Way::kToCommon, model, parameter);
}

void Naming::from_common(std::vector<Parameter>& parameters, const Architecture& model) const {
  for (Parameter& parameter : parameters) rearrange(*this, Way::kFromCommon, model, parameter);
  for (const ExpertStack& stack : stacks) {
    if (stacking != Stacking::kNever)
      stack.put_together(parameters, stacking == Stacking::kUnlessMtp ? kMtpStack : "");
  }
  for (const FusedModule& row : fusions) fusion_for(row, model).put_together(parameters);
  if (is_transposed) transpose_layers(parameters);
  for (Parameter& parameter : parameters)
    parameter.name = own_name_of(*this, parameter.name, model.layers).value_or(parameter.name);
}

NameMap::NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs) {
  for (const auto& [left, right] : pairs) add(left, right);
}

std::optional<std::string> NameMap::forward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, left, right)) return result;
  }
  return std::nullopt;
}

std::optional<std::string> NameMap::backward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, right, left)) return result;
  }
  return std::nullopt;
}

}  // namespace reshard
