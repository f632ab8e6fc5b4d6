#include "formats/fsdp/flat_params.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "state/names.h"

namespace reshard {
namespace {

using Item = RankFiles::Item;
using ShapeEntry = ParameterShapes::Entry;

constexpr std::string_view kFlatParam = "_flat_param";
constexpr int64_t kAlignmentBytes = 16;

bool is_flat_param(const Item& item) {
  return item.mesh && item.shape.size() == 1 && is_flat_buffer(dotted(item.path));
}

std::string name_of(const Item& item) { return without_wrappers(dotted(item.path)); }

const Source* source_of(const Tensor& tensor) {
  const Source* source = nullptr;
  tensor.visit_range(0, std::min<int64_t>(tensor.numel(), 1), 0,
                     [&](const Run& run) { source = run.source; });
  return source;
}

/// One wrapped module, with its flat buffer.
struct FsdpUnit {
  const Item* flat = nullptr;
  /// The entries of ParameterShapes that belong to it, in their order.
  std::vector<const ShapeEntry*> listed;
  /// The parameters that the files hold as pieces.
  std::vector<const Item*> with_pieces;

  int64_t numel() const { return flat->shape[0]; }
  int64_t ranks() const { return numel_of(flat->mesh.value_or(Dims())); }
};

class Unflattener {
 public:
  Unflattener(RankFiles& ranks, const ParameterShapes& shapes) : ranks_(ranks), shapes_(shapes) {
    for (const Item& item : ranks.items()) {
      if (!is_flat_param(item)) continue;
      const std::string key = name_of(item);
      units_[key.substr(0, key.size() - kFlatParam.size())].flat = &item;
      for (const HeldPiece& held : item.pieces) flat_sources_.insert(source_of(held.piece.tensor));
    }
    flat_sources_.erase(nullptr);
    for (const ShapeEntry& entry : shapes.entries) {
      listed_.emplace(without_wrappers(entry.name), &entry);
      if (FsdpUnit* unit = unit_for(entry)) unit->listed.push_back(&entry);
    }
    for (const Item& item : ranks.items()) {
      if (FsdpUnit* unit = is_piece(item) ? unit_above(name_of(item)) : nullptr) {
        unit->with_pieces.push_back(&item);
        unit_of_piece_.emplace(&item, unit);
      }
    }
  }

  StateDict run() && {
    for (const Item& item : ranks_.items()) {
      if (const auto unit = unit_of_piece_.find(&item); unit != unit_of_piece_.end()) {
        leaves_.push_back({item.path, from_pieces(item, *unit->second)});
      } else if (is_flat_param(item)) {
        add_unit(*unit_above(name_of(item)));
      } else {
        leaves_.push_back(ranks_.join(item));
      }
    }
    return std::move(leaves_);
  }

 private:
  /// The innermost wrapped module that a name lies in.
  FsdpUnit* unit_above(std::string name) {
    while (!name.empty()) {
      name.pop_back();
      name.resize(name.rfind('.') + 1);
      if (const auto unit = units_.find(name); unit != units_.end()) return &unit->second;
    }
    return nullptr;
  }

  FsdpUnit* unit_for(const ShapeEntry& entry) {
    if (entry.buffer_key.empty()) return unit_above(without_wrappers(entry.name));
    FsdpUnit* unit = unit_above(without_wrappers(entry.buffer_key));
    if (unit == nullptr || name_of(*unit->flat) != without_wrappers(entry.buffer_key)) {
      throw usage_error("{}: it lists '{}', but {} has no such flat buffer", shapes_.source,
                        entry.buffer_key, file());
    }
    return unit;
  }

  /// Whether an item is made of the ranks' flat pieces of a parameter. It looks like a 1-D buffer,
  /// but its pieces differ in size or lie in a flat buffer.
  bool is_piece(const Item& item) const {
    if (item.value || item.mesh || item.shape.size() != 1) return false;
    return listed_.contains(name_of(item)) ||
           std::ranges::any_of(item.pieces, [&](const HeldPiece& held) {
             return held.piece.tensor.shape() != item.shape ||
                    flat_sources_.contains(source_of(held.piece.tensor));
           });
  }

  /// Joins a parameter's pieces. With hybrid sharding, ranks past the first group hold copies.
  Tensor joined_pieces(const Item& item, const FsdpUnit& unit) {
    std::vector<Tensor> pieces;
    std::vector<const void*> identities;
    for (const HeldPiece& held : item.pieces) {
      if (std::cmp_greater_equal(held.file, unit.ranks()) || held.piece.tensor.numel() == 0)
        continue;
      pieces.push_back(held.piece.tensor);
      identities.push_back(held.piece.tensor.identity());
    }
    if (pieces.empty()) return Tensor::zeros(item.dtype, {0});
    return joined_.emplace(identities, Tensor::concatenate(pieces, 0)).first->second;
  }

  Tensor from_pieces(const Item& item, const FsdpUnit& unit) {
    const Tensor flat = joined_pieces(item, unit);
    // The shapes list a tied weight under one of its names.
    for (const Item* same : unit.with_pieces) {
      const auto entry = listed_.find(name_of(*same));
      if (entry == listed_.end() ||
          (same != &item && joined_pieces(*same, unit).identity() != flat.identity())) {
        continue;
      }
      if (numel_of(entry->second->shape) != flat.numel()) {
        throw usage_error("{}: it gives '{}' the shape {}, but the files hold {} elements for it",
                          shapes_.source, name_of(item), to_string(entry->second->shape),
                          flat.numel());
      }
      return shaped_.emplace(flat.identity(), flat.reshape(entry->second->shape)).first->second;
    }
    return undetermined(flat, formatted("the shape of '{}' is not recorded", name_of(item)));
  }

  void add_unit(const FsdpUnit& unit) {
    const Leaf leaf = ranks_.join(*unit.flat);
    const Tensor& flat = *leaf.tensor();
    const std::string key = name_of(*unit.flat);
    if (!unit.with_pieces.empty()) {
      if (!pieces_fill(unit)) {
        leaves_.push_back(
            {leaf.path, undetermined(flat, formatted("the named pieces do not fill '{}'", key))});
      }
      return;
    }
    int64_t listed_numel = 0;
    for (const ShapeEntry* entry : unit.listed)
      listed_numel = checked_add(listed_numel, numel_of(entry->shape));
    if (shapes_.is_ordered && listed_numel == unit.numel()) {
      cut(unit, flat);
      return;
    }
    std::string problem = formatted(
        "'{}' is a flat buffer, and the files do not say which parameters are in it", key);
    if (!shapes_.source.empty()) {
      problem += formatted("; {} accounts for {} of its {} elements", shapes_.source, listed_numel,
                           unit.numel());
    }
    leaves_.push_back({leaf.path, undetermined(flat, problem)});
  }

  bool pieces_fill(const FsdpUnit& unit) {
    std::set<const void*> seen;
    int64_t least = 0;
    int64_t most = unit.ranks() - 1;
    for (const Item* item : unit.with_pieces) {
      const Tensor flat = joined_pieces(*item, unit);
      if (!seen.insert(flat.identity()).second) continue;
      least += flat.numel();
      // Mixed precision aligns for the narrower type that the model computes in.
      most +=
          round_up(flat.numel(), kAlignmentBytes / std::min<int64_t>(width_of(flat.dtype()), 2));
    }
    return least <= unit.numel() && unit.numel() <= most;
  }

  void cut(const FsdpUnit& unit, const Tensor& flat) {
    int64_t offset = 0;
    for (const ShapeEntry* entry : unit.listed) {
      const int64_t numel = numel_of(entry->shape);
      leaves_.push_back({{{entry->name}}, flat.narrow(0, offset, numel).reshape(entry->shape)});
      offset += numel;
    }
  }

  Tensor undetermined(const Tensor& flat, std::string_view problem) const {
    return Tensor::unreadable(
        flat.dtype(), flat.shape(),
        ambiguous("{}: {}", file(), problem)
            .with_hint(message("pass {} with a file that has the name and shape of each parameter, "
                               "in order, as {}",
                               option::kShapes,
                               R"({"_flat_param": [["linear.weight", [4, 8]], ...], ...})")));
  }

  std::string file() const { return ranks_.files()[0].string(); }

  RankFiles& ranks_;
  const ParameterShapes& shapes_;
  std::map<std::string, FsdpUnit> units_;  ///< By the module's path, with its final dot.
  std::set<const Source*> flat_sources_;
  std::unordered_map<std::string, const ShapeEntry*> listed_;
  std::unordered_map<const Item*, const FsdpUnit*> unit_of_piece_;
  /// These two caches give the names of a tied weight the same Tensor.
  std::map<std::vector<const void*>, Tensor> joined_;
  std::unordered_map<const void*, Tensor> shaped_;
  StateDict leaves_;
};

}  // namespace

bool has_flat_params(const RankFiles& ranks) {
  return std::ranges::any_of(ranks.items(), is_flat_param);
}

StateDict unflatten_params(RankFiles& ranks, const ParameterShapes& shapes) {
  return reading(ranks.files()[0].string(), [&] { return Unflattener(ranks, shapes).run(); });
}

}  // namespace reshard
