// A store that cannot rename gets its files under their final names. A hidden file beside them says
// that the output is not whole yet, and lists the names that it covers. Its own name is the job's.
#pragma once

#include "core/plan.h"
#include "storage/files.h"

namespace reshard {

/// The files and folders that a plan puts directly into its output folder.
std::set<std::string> top_level_names(const Plan& plan);

/// The names that a mark lists. A mark that is gone has none.
std::set<std::string> names_covered_by(const Location& mark);

/// The marks of other jobs in `folder` that cover any of `names`.
std::vector<Location> marks_over(const Location& folder, const std::set<std::string>& names);

/// Returns an error if a job has not finished the entries `names` of `folder`, or that folder.
std::optional<Error> unfinished_upload_of(const Location& folder, std::set<std::string> names);

/// Puts this job's mark into `folder`, in the place of the marks `replaced`. Of two jobs that do so
/// at once, at least one throws.
Location set_mark(const Location& folder, const std::set<std::string>& names,
                  std::span<const Location> replaced);

/// Throws if another job has replaced the mark. It asks the store, and not a listing.
void require_mark(const Location& mark);

}  // namespace reshard
