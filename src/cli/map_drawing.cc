#include "cli/map_drawing.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace reshard::cli {
namespace {

constexpr size_t kMostRows = 24;
constexpr int64_t kMostColumns = 32;

std::string strip_of(const RankMap::Row& row, int64_t files_per_column) {
  std::string strip;
  for (auto files = std::span(row.bytes_in_files); !files.empty();) {
    const auto column = files.first(std::min<size_t>(files.size(), files_per_column));
    const int64_t bytes = std::accumulate(column.begin(), column.end(), int64_t{0});
    strip += bytes == 0 ? '.' : bytes >= row.size_bytes ? '#' : '+';
    files = files.subspan(column.size());
  }
  return strip;
}

/// Where each rank has a folder, the files' own names are all alike.
std::string short_name(const Path& file, const RankMap& map) {
  const bool is_one_folder =
      Path(map.files.front()).parent_path() == Path(map.files.back()).parent_path();
  return is_one_folder ? file.filename() : file.parent_path().filename() / file.filename();
}

}  // namespace

std::string drawing_of(const RankMap& map, std::string_view part) {
  if (map.files.empty()) return "";
  const int64_t files_per_column = divide_up(std::ssize(map.files), kMostColumns);
  std::string span = short_name(map.files.front(), map);
  if (map.files.size() > 1) span += " to " + short_name(map.files.back(), map);
  std::string text =
      formatted("\n{}: {}, {} to a column (# has all, + some, . none)\n  {}\n", part,
                counted(std::ssize(map.files), "file"), files_per_column, printable(span));
  for (const RankMap::Row& row : with_at_most(map, kMostRows).rows) {
    text += formatted(
        "  {}  {:>9}  {}\n", strip_of(row, files_per_column), human_bytes(row.size_bytes),
        printable(row.first == row.last ? row.first : formatted("{} to {}", row.first, row.last)));
  }
  return text;
}

}  // namespace reshard::cli
