// Output is written in a hidden folder inside its target, and renamed into place once it is whole.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/plan.h"
#include "engine/os.h"

namespace reshard {

/// Whatever was not committed is removed when this ends, with the folders made for it.
class Staging {
 public:
  explicit Staging(fs::path folder);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Removes what killed jobs left in `folder`.
  static void clear_abandoned(const fs::path& folder);

  fs::path path_for(const Output& output) const;

  /// Moves the outputs into place in their order. `displaced` names the files that may give way, in
  /// the order in which they go; any other file in the way is an error. If that fails, all is put
  /// back.
  void commit(std::span<const Output> outputs, std::span<const std::string> displaced, bool sync);

 private:
  void make_folders(const fs::path& folder);
  void move(const fs::path& from, const fs::path& to);
  void discard() noexcept;

  fs::path folder_;
  fs::path staging_;
  std::vector<fs::path> made_folders_;
  std::optional<Descriptor> lock_;
  std::vector<std::pair<fs::path, fs::path>> moves_to_undo_;
};

}  // namespace reshard
