#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>

#include "base/text.h"
#include "engine/read/batches.h"
#include "jobs/inspect/inspect.h"

namespace reshard {
namespace {

using Row = RankMap::Row;

/// The name up to its first number, or else without its last part.
std::string layer_of(const std::string& name) {
  const std::vector<std::string> parts = split(name, '.');
  const auto number = std::ranges::find_if(
      parts, [](const std::string& part) { return parse_count(part).has_value(); });
  if (number == parts.end() && parts.size() < 2) return name;
  return join({parts.begin(), number == parts.end() ? number - 1 : number + 1}, ".");
}

void merge_row(Row& row, const Row& next) {
  row.last = next.last;
  row.tensors += next.tensors;
  row.size_bytes += next.size_bytes;
  std::ranges::transform(row.bytes_in_files, next.bytes_in_files, row.bytes_in_files.begin(),
                         std::plus());
}

bool have_same_holders(const Row& left, const Row& right) {
  const auto holds = [](int64_t bytes) { return bytes > 0; };
  return std::ranges::equal(left.bytes_in_files, right.bytes_in_files, {}, holds, holds);
}

using BytesByFile = std::unordered_map<const Source*, int64_t>;

void add_bytes_by_file(const Tensor& tensor, BytesByFile& bytes_by_file) {
  try {
    tensor.visit_all_stored([&](const Run& run) {
      if (const Source* file = run.source->file_position().file)
        bytes_by_file[file] += run.numel() * run.target_width();
    });
  } catch (const Error&) {
    return;  // What cannot be read lies nowhere, and the other commands say why.
  }
}

}  // namespace

RankMap rank_map_of(std::span<const NamedTensor> tensors, const Context& context) {
  WorkerPool pool(context);
  open_items(mapped(tensors, &NamedTensor::tensor), pool);
  std::vector<std::pair<Row, BytesByFile>> layers;
  std::unordered_map<std::string, size_t> positions;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.rank() == 0) continue;
    const std::string layer = layer_of(name);
    const auto [position, is_new] = positions.emplace(layer, layers.size());
    if (is_new) layers.emplace_back(Row{layer, layer}, BytesByFile());
    auto& [row, bytes_by_file] = layers[position->second];
    ++row.tensors;
    row.size_bytes += tensor.size_bytes();
    add_bytes_by_file(tensor, bytes_by_file);
  }

  std::map<std::string, size_t, decltype(&natural_less)> columns(natural_less);
  for (const auto& [row, bytes_by_file] : layers) {
    for (const auto& [file, bytes] : bytes_by_file) columns.emplace(file->name(), 0);
  }
  RankMap map;
  for (auto& [name, column] : columns) {
    column = map.files.size();
    map.files.push_back(name);
  }
  for (auto& [row, bytes_by_file] : layers) {
    row.bytes_in_files.resize(map.files.size());
    for (const auto& [file, bytes] : bytes_by_file)
      row.bytes_in_files[columns.at(file->name())] += bytes;
    if (!map.rows.empty() && have_same_holders(map.rows.back(), row)) {
      merge_row(map.rows.back(), row);
    } else {
      map.rows.push_back(std::move(row));
    }
  }
  return map;
}

RankMap with_at_most(const RankMap& map, size_t most_rows) {
  const auto& [files, rows] = map;
  const size_t together = (rows.size() + most_rows - 1) / most_rows;
  RankMap coarse{files};
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i % together == 0) {
      coarse.rows.push_back(rows[i]);
    } else {
      merge_row(coarse.rows.back(), rows[i]);
    }
  }
  return coarse;
}

}  // namespace reshard
