#include "models/blocks/expert_stack.h"

#include <map>

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/blocks/fusion.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr std::string_view kExpertList = ".mlp.experts.";

/// The length of each of the axes 'E', 'M', 'R' and 'C'.
using Lengths = std::map<char, int64_t>;

Dims shape_for(std::string_view letters, const Lengths& lengths) {
  return mapped(letters, [&](char letter) { return lengths.at(letter); });
}

/// Gives `tensor`, whose axes are `from`, the axes `to`.
Tensor rearranged(const Tensor& tensor, std::string_view from, std::string_view to,
                  const Lengths& lengths) {
  return tensor.reshape(shape_for(from, lengths)).permute(mapped(to, [&](char letter) {
    return from.find(letter);
  }));
}

std::string letters_of(std::string_view axes) { return join(split(axes, ' '), ""); }

/// The axes of one member.
std::string member_letters(std::string_view axes) { return contains(axes, "C") ? "RC" : "R"; }

Lengths lengths_in(const Parameter& whole, const ExpertStack& stack) {
  const Dims& shape = shape_of(whole);
  const std::vector<std::string> axes = split(stack.axes, ' ');
  Lengths lengths{{'M', std::ssize(stack.members)}};
  for (size_t i = 0; i < axes.size() && axes.size() == shape.size(); ++i) {
    const std::string other = replaced(axes[i], "M", "");
    if (!other.empty()) lengths[other[0]] = shape[i] / (other == axes[i] ? 1 : lengths['M']);
  }
  if (axes.size() != shape.size() || numel_of(shape) == 0 || lengths.at('E') > UINT16_MAX ||
      numel_of(shape_for(letters_of(stack.axes), lengths)) != numel_of(shape)) {
    throw Malformed("'{}' has the shape {}, which is not that of stacked experts", whole.name,
                    to_string(shape));
  }
  return lengths;
}

}  // namespace

void ExpertStack::take_apart(std::vector<Parameter>& parameters) const {
  const std::string ending = formatted("{}{}", kExpertList, name);
  const std::string own = member_letters(axes);
  for (Parameter& whole : std::exchange(parameters, {})) {
    if (!whole.name.ends_with(ending)) {
      parameters.push_back(std::move(whole));
      continue;
    }
    const Lengths lengths = lengths_in(whole, *this);
    const Parameter sorted = transformed(whole, [&](const Tensor& tensor) {
      return rearranged(tensor, letters_of(axes), "EM" + own, lengths);
    });
    const std::string prefix = whole.name.substr(0, whole.name.size() - name.size());
    for (int64_t expert = 0; expert < lengths.at('E'); ++expert) {
      for (int64_t member = 0; member < std::ssize(members); ++member) {
        parameters.push_back(transformed(sorted, [&](const Tensor& tensor) {
          return tensor.narrow(0, expert, 1).narrow(1, member, 1).reshape(shape_for(own, lengths));
        }));
        parameters.back().name = formatted("{}{}.{}", prefix, expert, members[member]);
      }
    }
  }
}

void ExpertStack::put_together(std::vector<Parameter>& parameters, std::string_view except) const {
  // For each layer, the position that its stack takes, and the parts by expert and by member.
  std::map<std::string, std::pair<size_t, std::map<std::pair<int64_t, int64_t>, Parameter>>> layers;
  for (Parameter& one : std::exchange(parameters, {})) {
    const size_t at = one.name.find(kExpertList);
    const std::string prefix =
        one.name.substr(0, at == one.name.npos ? 0 : at + kExpertList.size());
    const std::optional<InStack> expert = in_stack(prefix, one.name);
    const auto member = std::ranges::find(members, expert ? expert->rest : "");
    if (!expert || member == members.end() || (!except.empty() && prefix.starts_with(except))) {
      parameters.push_back(std::move(one));
      continue;
    }
    const auto [layer, is_new] = layers.try_emplace(prefix);
    if (is_new) {
      layer->second.first = parameters.size();
      parameters.emplace_back();
    }
    layer->second.second.emplace(std::pair(expert->layer, member - members.begin()),
                                 std::move(one));
  }
  for (const auto& [prefix, layer] : layers) {
    const auto parts = mapped(layer.second, [](const auto& entry) { return entry.second; });
    const Dims& shape = shape_of(parts[0]);
    const Lengths lengths{{'E', std::ssize(parts) / std::ssize(members)},
                          {'M', std::ssize(members)},
                          {'R', shape.at(0)},
                          {'C', shape.back()}};
    const auto merged = mapped(split(axes, ' '), [&](const std::string& letters) {
      return numel_of(shape_for(letters, lengths));
    });
    require_same_scalars(parts);
    Parameter& whole = parameters[layer.first];
    whole = combined(parts, [&](std::span<const Tensor> tensors) {
      return rearranged(Tensor::concatenate(tensors, 0), "EM" + member_letters(axes),
                        letters_of(axes), lengths)
          .reshape(merged);
    });
    whole.name = prefix + std::string(name);
  }
}

}  // namespace reshard
