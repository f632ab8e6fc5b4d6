#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "containers/json.h"
#include "formats/fsdp/flat_params.h"
#include "state/optimizer_tree.h"

namespace reshard {

ParameterShapes read_shapes_file(const Location& path) {
  const Document document = read_json(path);
  ParameterShapes shapes{.source = path.string(), .is_ordered = true};
  std::unordered_set<std::string> names;
  try {
    for (const auto& [buffer_key, parameters] : document.root.pairs()) {
      for (const Value parameter : parameters.items()) {
        shapes.entries.push_back({std::string(parameter.at(0).text()), parameter.at(1).dims(),
                                  std::string(buffer_key.text())});
        checked_numel(shapes.entries.back().shape);
        if (!names.insert(shapes.entries.back().name).second) {
          throw usage_error("{}: it lists '{}' twice", path, shapes.entries.back().name);
        }
      }
    }
  } catch (const Malformed& problem) {
    throw usage_error("{}: entry {}: {}", path, shapes.entries.size() + 1, problem.what())
        .with_hint(
            R"(it should look like {"layers.0._flat_param": [["layers.0.weight", [4, 8]]]})");
  }
  return shapes;
}

ParameterShapes shapes_from_optimizer(StateDict leaves, const Location& where) {
  ParameterShapes shapes{.source = where.string()};
  const std::vector<KeyPath> roots = find_optimizers(leaves);
  if (roots.size() != 1) return shapes;
  const SavedOptimizer saved = reading(
      where, [&] { return parse_optimizer(extract_optimizer(leaves, roots[0]), roots[0].size()); });

  // Only these slots are known to have the shape of their parameter.
  std::unordered_map<std::string_view, Dims> known;
  for (const SavedOptimizer::State& state : saved.states) {
    for (const auto& [slot, tensor] : state.slots) {
      if (is_one_of(slot, {"exp_avg", "momentum_buffer", "square_avg", "sum"})) {
        known.emplace(state.parameter, tensor.shape());
      }
    }
  }
  // Only the groups are in order. The state is listed as the ranks happened to report it.
  shapes.is_ordered = true;
  for (const OptimizerGroup& group : saved.optimizer.groups) {
    for (const std::string& name : group.members) {
      if (const auto shape = known.extract(name))
        shapes.entries.push_back({name, shape.mapped(), ""});
    }
  }
  for (const auto& [name, shape] : known) {
    shapes.entries.push_back({std::string(name), shape, ""});
    shapes.is_ordered = false;
  }
  return shapes;
}

}  // namespace reshard
