#include "models/blocks/fusion.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "engine/read/gather.h"
#include "state/parameters.h"

namespace reshard {
namespace {

std::string as_part(std::string_view module) { return formatted(".{}.", module); }

/// Replaces the first `old_axes` axes.
Tensor with_leading(const Tensor& tensor, size_t old_axes, Dims axes) {
  std::ranges::copy(std::span(tensor.shape()).subspan(old_axes), std::back_inserter(axes));
  return tensor.reshape(std::move(axes));
}

int64_t rows_over(const Parameter& parameter, int64_t divisor) {
  const Dims& shape = shape_of(parameter);
  if (shape.empty() || divisor == 0 || shape[0] % divisor != 0) {
    throw Malformed("'{}' has the shape {}, but its rows should be a multiple of {}",
                    parameter.name, to_string(shape), divisor);
  }
  return shape[0] / divisor;
}

}  // namespace

void Fusion::take_apart(std::vector<Parameter>& parameters) const {
  int64_t shares = 0;
  for (const Member& member : members) shares += member.share;
  for (Parameter& fused : std::exchange(parameters, {})) {
    if (!contains(fused.name, as_part(module))) {
      parameters.push_back(std::move(fused));
      continue;
    }
    if (has_member_axis && shape_of(fused).size() >= 2) {
      const int64_t rows = shape_of(fused)[0] * shape_of(fused)[1];
      fused = transformed(fused, [&](const Tensor& one) { return with_leading(one, 2, {rows}); });
    }
    const int64_t unit = rows_over(fused, groups * shares);
    int64_t begin = 0;
    for (const Member& member : members) {
      const int64_t length = member.share * unit;
      parameters.push_back(transformed(fused, [&](const Tensor& tensor) {
        const Tensor blocks = with_leading(tensor, 1, {groups, shares * unit});
        return with_leading(blocks.narrow(1, begin, length), 2, {groups * length});
      }));
      parameters.back().name = replaced(fused.name, as_part(module), as_part(member.module));
      begin += length;
    }
  }
}

void Fusion::put_together(std::vector<Parameter>& parameters) const {
  const std::vector<Parameter> apart = std::exchange(parameters, {});
  std::unordered_map<std::string_view, const Parameter*> by_name;
  for (const Parameter& parameter : apart) by_name.emplace(parameter.name, &parameter);
  const auto fuse = [&](std::span<const Tensor> tensors) {
    std::vector<Tensor> blocks;
    for (const Tensor& tensor : tensors)
      blocks.push_back(with_leading(tensor, 1, {groups, tensor.shape()[0] / groups}));
    const Tensor fused = Tensor::concatenate(blocks, 1);
    const int64_t rows = groups * fused.shape()[1];
    const int64_t count = std::ssize(members);
    return with_leading(fused, 2, has_member_axis ? Dims{count, rows / count} : Dims{rows});
  };
  const std::string first = as_part(members[0].module);
  for (const Parameter& parameter : apart) {
    const auto is_it = [&](const Member& one) {
      return contains(parameter.name, as_part(one.module));
    };
    if (std::ranges::none_of(members, is_it)) parameters.push_back(parameter);
    if (!is_it(members[0])) continue;
    std::vector<Parameter> parts;
    for (const Member& member : members) {
      const std::string name = replaced(parameter.name, first, as_part(member.module));
      if (!by_name.contains(name)) throw Malformed("'{}' is missing", name);
      rows_over(parts.emplace_back(*by_name.at(name)), groups);
    }
    require_same_scalars(parts);
    parameters.push_back(combined(parts, fuse));
    parameters.back().name = replaced(parameter.name, first, as_part(module));
  }
}

void require_same_scalars(std::span<const Parameter> parts) {
  for (const auto& [slot, first] : parts[0].slots) {
    if (first.rank() > 0) continue;
    for (const Parameter& part : parts.subspan(1)) {
      const std::optional<Tensor> own = find_slot(part, slot);
      if (!own || own->identity() == first.identity() || read_numbers(*own) == read_numbers(first))
        continue;
      throw Malformed("'{}' and '{}' become one tensor, but the optimizer has another {} for each",
                      parts[0].name, part.name, slot);
    }
  }
}

Parameter with_rows_permuted(const Parameter& parameter, Dims axes, std::vector<size_t> order) {
  const int64_t rows = numel_of(axes);
  if (rows_over(parameter, rows) != 1) {
    throw Malformed("'{}' has the shape {}, but should have {} rows", parameter.name,
                    to_string(shape_of(parameter)), rows);
  }
  for (size_t axis = 1; axis < shape_of(parameter).size(); ++axis) order.push_back(order.size());
  return transformed(parameter, [&](const Tensor& tensor) {
    return with_leading(with_leading(tensor, 1, axes).permute(order), axes.size(), {rows});
  });
}

}  // namespace reshard
