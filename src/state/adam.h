// The implementations of Adam have the same moments, but keep their step in different places:
//
//   torch.optim                          a float32 tensor in each parameter's state
//   DeepSpeedCPUAdam                     an int in each parameter's state
//   DeepSpeed's FusedAdam                the same, and a step in the group that stays 0
//   apex's and Transformer Engine's      an int in the group, and none in the state
//
// All but torch's also read `bias_correction` from the group.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// What the Adam of a job that resumes needs of a saved state. By default that is torch's.
struct AdamForm {
  bool has_step_in_state = true;
  /// Unset to keep the type that it has.
  std::optional<DType> step_dtype = DType::kFloat32;
  bool has_step_in_group = false;
  bool reads_bias_correction = false;
  /// Whether it is known to lack torch's `amsgrad` and `maximize`.
  bool lacks_variants = false;

  /// The form of a job's own save. Unset if that has no state of Adam.
  static std::optional<AdamForm> of(const Checkpoint& save);
};

/// Gives each parameter the step that its group has counted for it.
void copy_steps_from_groups(Checkpoint& checkpoint);

/// Moves the steps to where `form` has them. Throws if that Adam would compute something else.
/// Other optimizers stay as they are.
void fit_adam(Checkpoint& checkpoint, const AdamForm& form);

/// Gives Adam's steps the place and the type that torch has, and leaves the groups as they are.
void count_steps_as_torch(Checkpoint& checkpoint);

}  // namespace reshard
