#include "formats/pointer.h"

#include "base/text.h"
#include "containers/json.h"
#include "storage/input_file.h"

namespace reshard {

bool is_pointer_name(std::string_view name) {
  return is_one_of(name, {kTrackerName, kLatestTrainStateName, "latest", "latest_universal"});
}

void follow_pointer(const Folder& folder, std::string_view name, Candidate& candidate) {
  const Location above = parent_of(folder.path);
  if (!is_file(above / name)) return;
  candidate.pointer = above / name;
  candidate.home = above;
}

Location pointed_at(const Location& pointer) {
  constexpr int64_t kLargestFile = 4096;
  const std::string content = decode_text(read_file(pointer, kLargestFile));
  const std::string_view text = trimmed(content);
  if (text.empty()) throw damaged("{}: it is empty, but should name a checkpoint", pointer);
  Location plain = path_inside(pointer.parent_path(), text, pointer.string());
  // Megatron pads the number, and GLM's trainer does not.
  const std::optional<int64_t> iteration = parse_count(text);
  if (pointer.filename() != kTrackerName || !iteration) return plain;
  const Location padded = pointer.parent_path() / formatted("iter_{:07}", *iteration);
  return is_folder(plain) && !is_folder(padded) ? plain : padded;
}

}  // namespace reshard
