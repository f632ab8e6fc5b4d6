// A pointer is the small file beside a run's checkpoints that names the one to resume from.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Megatron's pointer, which it calls the tracker file.
inline constexpr const char* kTrackerName = "latest_checkpointed_iteration.txt";
/// Newer releases of Megatron write this beside the tracker, and trust it more.
inline constexpr const char* kLatestTrainStateName = "latest_train_state.pt";

bool is_pointer_name(std::string_view name);

/// If the folder above has a file called `name`, makes that the candidate's pointer and home.
void follow_pointer(const Folder& folder, std::string_view name, Candidate& candidate);

/// The folder that a pointer names, which need not exist.
Location pointed_at(const Location& pointer);

}  // namespace reshard
