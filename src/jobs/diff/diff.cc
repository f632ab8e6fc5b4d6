#include "jobs/diff/diff.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "containers/json.h"
#include "engine/read/scanner.h"
#include "jobs/diff/align.h"
#include "jobs/locate/read.h"
#include "storage/input_file.h"
#include "transforms/cast.h"
#include "transforms/common_form.h"

namespace reshard {
namespace {

Dims index_at(int64_t position, const Dims& shape) {
  Dims index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis])
    index[axis] = position % shape[axis];
  return index;
}

/// The numbers in a setting. Unset for anything but a number or a sequence of numbers.
std::optional<std::vector<double>> numbers_in(Value value) {
  std::vector<double> numbers;
  for (const Value item : value.is_sequence() ? value.items() : std::span(&value, 1)) {
    if (!item.is(Value::Kind::kInteger) && !item.is(Value::Kind::kFloat)) return std::nullopt;
    numbers.push_back(item.real());
  }
  return numbers;
}

/// Each framework has settings of its own, so only those that both have are compared.
void compare_settings(const Optimizer& a, const Optimizer& b, Comparison& result) {
  std::unordered_map<std::string_view, const OptimizerGroup*> groups;
  for (const OptimizerGroup& group : b.groups) {
    for (const std::string& member : group.members) groups.emplace(member, &group);
  }
  for (const OptimizerGroup& own : a.groups) {
    std::set<const OptimizerGroup*> seen;
    for (const std::string& member : own.members) {
      const auto other = groups.find(member);
      if (other == groups.end() || !seen.insert(other->second).second) continue;
      for (const auto& [key, left] : own.settings.root.fields()) {
        if (!key.is(Value::Kind::kString)) continue;
        const Value right = other->second->settings.root.get(key.text());
        if (!numbers_in(left) || !numbers_in(right) || numbers_in(left) == numbers_in(right))
          continue;
        result.mismatches.push_back(
            {Mismatch::Kind::kSetting, Part::kOptimizer, std::string(key.text()),
             formatted("{} in A, {} in B, in the group of '{}'", to_json(left, JsonStyle::kCompact),
                       to_json(right, JsonStyle::kCompact), member)});
      }
    }
  }
}

/// Pairs tensors by name, and then compares all pairs in one scan.
class Comparer {
 public:
  Comparer(const DiffOptions& options, Comparison& result, Notes& notes)
      : options_(options), result_(result), notes_(notes) {}

  void add(Part part, std::span<const NamedTensor> a, std::span<const NamedTensor> b) {
    result_.parts.push_back(part);
    const std::array lists{a, b};
    std::array<std::unordered_map<std::string_view, const Tensor*>, 2> by_name;
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& [name, tensor] : lists.at(side)) by_name.at(side).emplace(name, &tensor);
    }
    std::set<const void*> paired;
    for (const auto& [name, left] : a) {
      const auto right = by_name[1].find(name);
      if (right == by_name[1].end()) continue;
      paired.insert({left.identity(), right->second->identity()});
      add_pair({.part = part, .name = name}, left, *right->second);
    }
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& [name, tensor] : lists.at(side)) {
        if (!by_name.at(1 - side).contains(name))
          add_single(part, side, name, tensor, paired.contains(tensor.identity()));
      }
    }
  }

  void add_part(Part part, const std::array<Checkpoint, 2>& models) {
    std::array lists{tensors_of(models[0], part), tensors_of(models[1], part)};
    for (size_t side = 0; side < 2; ++side) {
      if (!lists.at(side).empty()) continue;
      if (options_.part == Part::kMaster) lists.at(side) = models.at(side).weights();
      if (options_.part && lists.at(side).empty()) {
        throw not_found("{}: it has no {} tensors", result_.paths.at(side), name_of(part));
      }
      if (!options_.part && !lists.at(1 - side).empty()) {
        notes_.warn(formatted("only {} has {} tensors, so those were not compared",
                              result_.paths.at(1 - side), name_of(part)));
      }
    }
    if (lists[0].empty() || lists[1].empty()) return;
    add(part, lists[0], lists[1]);
    if (part == Part::kOptimizer && models[0].optimizer && models[1].optimizer)
      compare_settings(*models[0].optimizer, *models[1].optimizer, result_);
  }

  void run(const Context& context) {
    // A cast does not keep the bits of a NaN.
    const std::optional<Tolerance> tolerance = asks_for_cast(options_.selection)
                                                   ? options_.tolerance.value_or(Tolerance())
                                                   : options_.tolerance;
    Scanner scanner(context);
    const std::vector<Difference> differences = scanner.compare(items_, tolerance);
    scanner.finish_records();
    result_.tensors = std::ssize(pairs_);
    for (auto& [pair, item] : pairs_) {
      const Difference& difference = differences[item];
      result_.largest_error =
          std::max({result_.largest_error, difference.error, difference.tolerated_error});
      if (difference.count > 0 || pair.kind == Mismatch::Kind::kDtype)
        report(std::move(pair), difference);
    }
    std::ranges::stable_sort(result_.mismatches, {}, &Mismatch::part);
  }

 private:
  void add_single(Part part, size_t side, const std::string& name, const Tensor& tensor,
                  bool is_second_name) {
    const char label = side == 0 ? 'A' : 'B';
    if (is_second_name) {
      if (part == Part::kModel)
        notes_.add(formatted("only {} has '{}', a name of a tied weight", label, name));
      return;
    }
    Mismatch single{side == 0 ? Mismatch::Kind::kOnlyInA : Mismatch::Kind::kOnlyInB, part, name,
                    formatted("only in {}, as {}", label, tensor.describe())};
    single.tensors.at(side) = {name, tensor.dtype(), tensor.shape()};
    result_.mismatches.push_back(std::move(single));
  }

  void add_pair(Mismatch pair, const Tensor& left, Tensor right) {
    pair.tensors = {TensorInfo{pair.name, left.dtype(), left.shape()},
                    TensorInfo{pair.name, right.dtype(), right.shape()}};
    // Optimizers count in many types.
    const bool is_step = pair.part == Part::kOptimizer && pair.name.ends_with(".step") &&
                         left.numel() == 1 && right.numel() == 1;
    if (is_step) right = right.reshape(left.shape());
    const bool may_differ =
        is_step || (options_.tolerance && is_floating(left.dtype()) && is_floating(right.dtype()));
    const bool has_numbers = is_real(left.dtype()) && is_real(right.dtype());
    if (left.dtype() != right.dtype() && !(may_differ && has_numbers))
      pair.kind = Mismatch::Kind::kDtype;
    if (left.shape() != right.shape()) pair.kind = Mismatch::Kind::kShape;
    if (pair.kind != Mismatch::Kind::kValues)
      pair.message = formatted("{} in A, {} in B", left.describe(), right.describe());
    if (pair.kind == Mismatch::Kind::kShape ||
        (pair.kind == Mismatch::Kind::kDtype && !has_numbers)) {
      result_.mismatches.push_back(std::move(pair));
      return;
    }
    const auto [item, is_new] =
        positions_.emplace(std::pair(left.identity(), right.identity()), items_.size());
    if (is_new) items_.push_back({left, right});
    pairs_.emplace_back(std::move(pair), item->second);
  }

  void report(Mismatch pair, const Difference& difference) {
    const TensorInfo& tensor = *pair.tensors[0];
    pair.count = difference.count;
    pair.largest_error = difference.error;
    if (!pair.message.empty()) pair.message += "; ";
    if (difference.count == 0) {
      pair.message += "the values are equal";
    } else {
      pair.index = index_at(difference.position, tensor.shape);
      pair.message += formatted("{} of {} differ", difference.count,
                                counted(numel_of(tensor.shape), "element"));
      pair.message +=
          is_real(tensor.dtype)
              ? formatted(", by up to {:.3g}: {:.9g} and {:.9g} at {}", difference.error,
                          difference.left, difference.right, to_string(pair.index))
              : formatted(", first at {}", to_string(pair.index));
    }
    result_.mismatches.push_back(std::move(pair));
  }

  const DiffOptions& options_;
  Comparison& result_;
  Notes& notes_;
  std::vector<std::pair<Mismatch, size_t>> pairs_;
  /// Tied names, and frozen weights among the master weights, are read once.
  std::vector<Scanner::Item> items_;
  std::map<std::pair<const void*, const void*>, size_t> positions_;
};

}  // namespace

Comparison diff_tensors(std::span<const NamedTensor> a, std::span<const NamedTensor> b,
                        const Context& context) {
  const DiffOptions options;
  Comparison result;
  Notes notes;
  Comparer comparer(options, result, notes);
  comparer.add(Part::kModel, a, b);
  comparer.run(context);
  return result;
}

Comparison diff_models(std::array<Checkpoint, 2> models, const DiffOptions& options) {
  Comparison result{.paths = {models[0].origin.path.string(), models[1].origin.path.string()}};
  Notes notes;
  for (const Checkpoint& model : models) {
    if (model.parameters.empty())
      throw not_found("{}: there are no tensors in it", model.origin.path);
    notes.add(model.notes);
  }
  Comparer comparer(options, result, notes);
  reading(formatted("{} or {}", result.paths[0], result.paths[1]), [&] {
    align(models, options, notes);
    for (const Part part : kAllParts) {
      if (options.part.value_or(part) == part) comparer.add_part(part, models);
    }
  });
  if (result.parts.empty()) {
    throw usage_error("{} and {} have no part in common", result.paths[0], result.paths[1]);
  }
  comparer.run(models[0].origin.path.context());
  result.notes = notes.all();
  return result;
}

Comparison diff(const Location& a, const Location& b, const DiffOptions& options) {
  const Tolerance tolerance = options.tolerance.value_or(Tolerance());
  const bool is_sound = tolerance.absolute >= 0 && tolerance.relative >= 0;  // Not NaN either.
  if (!is_sound) throw usage_error("{} and {} take numbers from 0", option::kAtol, option::kRtol);
  // With no tokens, every row of an embedding would count as padding and go uncompared.
  if (options.vocab_size.value_or(1) < 1)
    throw usage_error("{} takes a number from 1, not {}", option::kVocabSize, *options.vocab_size);
  std::array models{open_for_comparing(a, options.sources[0], options.part),
                    open_for_comparing(b, options.sources[1], options.part)};
  InputWatch watch;
  for (const Checkpoint& model : models) watch.add(model.origin.files);
  Comparison result = diff_models(std::move(models), options);
  watch.require_unchanged();
  return result;
}

}  // namespace reshard
