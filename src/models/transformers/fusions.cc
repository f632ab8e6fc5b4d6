#include "models/transformers/fusions.h"

#include <algorithm>
#include <numeric>

#include "state/parameters.h"

namespace reshard::transformers {
namespace {

using Parameters = std::vector<Parameter>;

int64_t size_along(const Parameter& parameter, size_t axis) {
  const Dims& shape = shape_of(parameter);
  if (axis >= shape.size())
    throw Malformed("'{}' has the shape {}, which has too few axes", parameter.name,
                    to_string(shape));
  return shape[axis];
}

Tensor swapped(const Tensor& tensor, size_t first, size_t second) {
  std::vector<size_t> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[first], order[second]);
  return tensor.permute(order);
}

Parameter joined(std::span<const Parameter> parts, size_t axis) {
  const auto but_for_axis = [&](const Parameter& part) {
    Dims shape = shape_of(part);
    shape[axis] = 0;
    return std::pair(shape, part.weight.value().dtype());
  };
  for (const Parameter& part : parts) {
    size_along(part, axis);
    if (but_for_axis(part) == but_for_axis(parts[0])) continue;
    throw Malformed("'{}' is {}, which does not go with the {} of '{}'", part.name,
                    part.weight.value().describe(), parts[0].weight.value().describe(),
                    parts[0].name);
  }
  return combined(
      parts, [&](std::span<const Tensor> tensors) { return Tensor::concatenate(tensors, axis); });
}

Parameters cut(const Parameter& whole, size_t axis, const Dims& shares) {
  const int64_t size = size_along(whole, axis);
  const int64_t total = std::accumulate(shares.begin(), shares.end(), int64_t{0});
  if (size % total != 0) {
    throw Malformed("'{}' has the shape {}, which does not divide into {} parts on axis {}",
                    whole.name, to_string(shape_of(whole)), total, axis);
  }
  int64_t begin = 0;
  return mapped(shares, [&](int64_t share) {
    const int64_t length = size / total * share;
    begin += length;
    return transformed(
        whole, [&](const Tensor& tensor) { return tensor.narrow(axis, begin - length, length); });
  });
}

/// Cuts as torch.chunk does, so the last part may be shorter.
Parameters chunked(const Parameter& whole, size_t axis, int64_t count) {
  size_along(whole, axis);
  Parameters parts;
  for (int64_t part = 0; part < count; ++part) {
    const Box box = Box::whole(shape_of(whole)).chunk(axis, count, part);
    if (box.is_empty())
      throw Malformed("'{}' has the shape {}, which is too small for {} parts", whole.name,
                      to_string(shape_of(whole)), count);
    parts.push_back(transformed(whole, [&](const Tensor& tensor) { return tensor.slice(box); }));
  }
  return parts;
}

Parameter stacked(const Parameters& pieces) {
  const auto with_new_axis = [](const Tensor& tensor) {
    Dims shape = tensor.shape();
    shape.insert(shape.begin(), 1);
    return tensor.reshape(shape);
  };
  return joined(
      mapped(pieces, [&](const Parameter& one) { return transformed(one, with_new_axis); }), 0);
}

Parameters unstacked(const Parameter& stack) {
  const int64_t count = size_along(stack, 0);
  // The first size of an empty tensor is not bounded by any file's.
  if (stack.weight.value().numel() == 0) throw Malformed("'{}' is empty", stack.name);
  if (count > kMaxWorldSize) throw Malformed("'{}' is a stack of {}", stack.name, count);
  const Dims shape(shape_of(stack).begin() + 1, shape_of(stack).end());
  Parameters pieces;
  for (int64_t piece = 0; piece < count; ++piece) {
    pieces.push_back(transformed(
        stack, [&](const Tensor& tensor) { return tensor.narrow(0, piece, 1).reshape(shape); }));
  }
  return pieces;
}

/// Within each of `groups` equal parts of an axis, puts the even positions before the odd ones.
Parameter deinterleaved(const Parameter& parameter, size_t axis, int64_t groups, bool is_undone) {
  const int64_t size = size_along(parameter, axis);
  if (size % (2 * groups) != 0) {
    throw Malformed("'{}' has the shape {}, which does not hold {} equal lists of pairs",
                    parameter.name, to_string(shape_of(parameter)), groups);
  }
  const int64_t pairs = size / groups / 2;
  Dims shape = shape_of(parameter);
  shape[axis] = is_undone ? pairs : 2;
  shape.insert(shape.begin() + static_cast<ptrdiff_t>(axis), {groups, is_undone ? 2 : pairs});
  return transformed(parameter, [&](const Tensor& tensor) {
    return swapped(tensor.reshape(shape), axis + 1, axis + 2).reshape(tensor.shape());
  });
}

/// One step of a fusion, in one model.
class FusionStep {
 public:
  FusionStep(const Model& model, const Scope& scope, Value step, std::string subject)
      : model_(model), scope_(scope), step_(step), subject_(std::move(subject)) {}

  bool is(std::string_view kind) const { return step_.at(0).is_string(kind); }
  size_t index(size_t position) const { return step_.at(position).integer(); }
  int64_t setting(size_t position) const { return required(step_.at(position)); }

  Dims shares(size_t parts) const {
    if (step_.items().size() == 2) return Dims(parts, 1);
    if (step_.at(2).items().empty()) throw unknown();
    Dims shares = mapped(step_.at(2).items(), [&](Value path) { return required(path); });
    const int64_t common = std::reduce(shares.begin(), shares.end(), int64_t{0},
                                       [](int64_t a, int64_t b) { return std::gcd(a, b); });
    for (int64_t& share : shares) share /= common;
    return shares;
  }

  /// Does or undoes one of the steps that change each tensor on its own.
  void reorder(Parameters& parts, bool is_undone) const {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (is("transpose")) {
        parts[i] = with_axes_swapped(parts[i], index(1), index(2));
      } else if (is("deinterleave")) {
        parts[i] = deinterleaved(parts[i], index(1), 1, is_undone);
      } else if (!is("unpair")) {
        throw unknown();
      } else if (i < index(2)) {
        parts[i] = deinterleaved(parts[i], 0, setting(1), is_undone);
      }
    }
  }

 private:
  int64_t required(Value path) const {
    const int64_t number = model_.number(scope_, path.text()).value_or(0);
    if (number > 0 && number <= kMaxWorldSize) return number;
    throw ambiguous("{}: the layout of '{}' depends on {}{}, for which {} has no number",
                    model_.where(), subject_, scope_.section, path.text(), model_.config().where())
        .with_hint("add that setting to the config");
  }

  Error unknown() const {
    return unsupported("{}: transformers rearranges '{}' of {} in a way that is not known",
                       model_.where(), subject_, model_.facts().name)
        .with_hint("`reshard merge` writes the tensors as they are, and transformers loads that");
  }

  const Model& model_;
  const Scope& scope_;
  Value step_;
  std::string subject_;
};

}  // namespace

bool has_numbered_pieces(const Fusion& fusion) {
  return fusion.steps[0].at(0).is_string("stack") || fusion.steps[0].at(0).is_string("shards");
}

Parameter with_axes_swapped(const Parameter& parameter, size_t first, size_t second) {
  size_along(parameter, std::max(first, second));
  return transformed(parameter,
                     [&](const Tensor& tensor) { return swapped(tensor, first, second); });
}

Parameters fused(const Model& model, const Scope& scope, const Fusion& fusion, FileParts files) {
  Parameters parts = mapped(files, [](const Parameters& pieces) { return pieces[0]; });
  for (const Value row : fusion.steps) {
    const FusionStep step(model, scope, row, files[0][0].name);
    if (step.is("stack")) {
      parts = mapped(files, stacked);
    } else if (step.is("shards")) {
      if (std::ssize(files[0]) != step.setting(1))
        throw Malformed("'{}' is one of {} shards, and only {} are there", parts[0].name,
                        step.setting(1), files[0].size());
      parts = {joined(files[0], 0)};
    } else if (step.is("join")) {
      parts = {joined(parts, step.index(1))};
    } else if (step.is("split")) {
      parts = cut(parts[0], step.index(1), step.shares(fusion.live.size()));
    } else {
      step.reorder(parts, /*is_undone=*/false);
    }
  }
  return parts;
}

FileParts unfused(const Model& model, const Scope& scope, const Fusion& fusion, Parameters live) {
  const std::string subject = live[0].name;
  for (auto row = fusion.steps.rbegin(); row != fusion.steps.rend(); ++row) {
    const FusionStep step(model, scope, *row, subject);
    if (step.is("stack")) return mapped(live, unstacked);
    if (step.is("shards")) return {chunked(live[0], 0, step.setting(1))};
    if (step.is("join")) {
      live = chunked(live[0], step.index(1), std::ssize(fusion.files));
    } else if (step.is("split")) {
      live = {joined(live, step.index(1))};
    } else {
      step.reorder(live, /*is_undone=*/true);
    }
  }
  return mapped(live, [](const Parameter& one) { return Parameters{one}; });
}

}  // namespace reshard::transformers
