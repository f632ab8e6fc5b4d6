#include "models/megatron/order.h"

#include <map>

#include "base/text.h"
#include "models/blocks/naming.h"
#include "models/megatron/spelling.h"

namespace reshard {
namespace {

/// The row of the table of blocks that a parameter belongs to.
struct Row {
  Place place = Place::kEachLayer;
  int64_t block = INT64_MAX;
  int64_t module = 0;
  /// False if the parameter lies deeper than in the module itself, as an adapter's does.
  bool is_direct = false;
};

/// Finds rows by names. Each map leads from a name to the position of its row.
class Rows {
 public:
  Rows() {
    for (const bool is_direct : {true, false}) {
      for (int64_t index = 0; index < std::ssize(all_blocks()); ++index) {
        const Block& block = all_blocks()[index];
        NameMap& names =
            block.is_in_layers() || block.is_around_mtp_layer() ? in_layers_ : outside_;
        for (int64_t module = 0; module < std::ssize(block.modules); ++module) {
          const std::string name = block.megatron_name(block.modules[module].name);
          names.add(is_direct ? name : replaced(name, "@", "*"), std::to_string(rows_.size()));
          rows_.push_back({block.place, index, module, is_direct});
        }
      }
    }
  }

  std::optional<Row> find(const InLayer& name) const {
    const std::string own = replaced(with_own_expert_modules(name.rest), ".layer_norm_", ".");
    const std::optional<std::string> position =
        name.layer.empty() ? outside_.forward(replaced(own, "language_model.", ""))
                           : in_layers_.forward(own);
    return position ? std::optional(rows_[std::stoul(*position)]) : std::nullopt;
  }

 private:
  NameMap in_layers_;
  NameMap outside_;
  std::vector<Row> rows_;
};

std::optional<Row> row_of(const std::string& name) {
  static const Rows rows;
  return is_of_tower(name) ? std::nullopt : rows.find(in_any_layer(name));
}

using SortKey = std::array<int64_t, 10>;

/// Gives the numbers of the layers that a name is in, from the outermost.
Dims layer_numbers(std::string_view layer) {
  Dims numbers;
  for (const std::string& part : split(layer, '.')) {
    if (const std::optional<int64_t> number = parse_count(part)) numbers.push_back(*number);
  }
  numbers.resize(2);
  return numbers;
}

/// Sorts a parameter that the table lacks to the end of its layer, or to the end of the model.
SortKey registration_key(const std::string& name, FusedNormOrder norms) {
  if (is_of_tower(name)) return {-1};
  const InLayer own = in_any_layer(name);
  const Row row = row_of(name).value_or(Row{own.layer.empty() ? Place::kHead : Place::kEachLayer});
  const bool is_mtp = is_of_mtp(name);
  const Place part = is_mtp              ? Place::kBeforeMtpLayer
                     : own.layer.empty() ? row.place
                                         : Place::kEachLayer;
  const int64_t side = row.place == Place::kBeforeMtpLayer  ? -1
                       : row.place == Place::kAfterMtpLayer ? 1
                                                            : 0;
  const Dims layers = layer_numbers(own.layer);
  const int64_t expert = expert_in(name).value_or(Numbered()).number;
  const bool is_early = contains(name, ".layer_norm_") == (norms == FusedNormOrder::kFirst);
  // Grouped experts share their modules, and each of them has its bias right after its weight.
  return {static_cast<int64_t>(part),
          layers[0],
          side,
          layers[1],
          row.block,
          contains(name, ".local_experts.") ? expert : 0,
          row.module,
          is_early ? 0 : 1,
          expert,
          contains(name.substr(name.rfind('.') + 1), "bias") ? 1 : 0};
}

void sort_by(std::vector<Parameter>& parameters, const std::vector<SortKey>& keys) {
  std::vector<std::pair<SortKey, size_t>> order;
  for (const SortKey& key : keys) order.emplace_back(key, order.size());
  std::ranges::sort(order);
  std::vector<Parameter> unsorted = std::exchange(parameters, {});
  for (const auto& [key, position] : order) parameters.push_back(std::move(unsorted[position]));
}

}  // namespace

void sort_as_registered(std::vector<Parameter>& parameters, FusedNormOrder norms) {
  sort_by(parameters, mapped(parameters, [&](const Parameter& one) {
            return registration_key(one.name, norms);
          }));
}

bool has_known_position(const std::string& name) { return row_of(name).value_or(Row()).is_direct; }

void gather_experts(std::vector<Parameter>& parameters) {
  // For each name without its expert's number, the position of the first expert's.
  std::map<std::string, int64_t> firsts;
  int64_t position = 0;
  sort_by(parameters, mapped(parameters, [&](const Parameter& one) {
            const std::optional<Numbered> expert = expert_in(one.name);
            ++position;
            if (!expert) return SortKey{position};
            // Grouped experts have their weights and their biases in turn.
            const std::string run = replaced(expert->prefix, ".bias", ".weight");
            return SortKey{firsts.emplace(run, position).first->second, expert->number};
          }));
}

}  // namespace reshard
