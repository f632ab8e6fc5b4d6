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

/// What the Adam of a resuming job expects of saved state. The defaults describe torch's Adam.
struct AdamForm {
  bool has_step_in_state = true;
  /// The dtype of each parameter's step. If it is unset, the steps keep their saved dtype.
  std::optional<DType> step_dtype = DType::kFloat32;
  bool has_step_in_group = false;
  bool reads_bias_correction = false;
  /// Whether this Adam is known to lack torch's `amsgrad` and `maximize`.
  bool lacks_variants = false;

  /// Infers the form from a checkpoint that the job itself saved. Unset if it has no Adam state.
  static std::optional<AdamForm> of(const Checkpoint& save);
};

/// Gives each parameter the step that its group has counted for it.
void copy_steps_from_groups(Checkpoint& checkpoint);

/// Moves the steps to where `form` has them. Throws if the Adam that `form` describes would compute
/// other updates than the saved one. Optimizers other than Adam stay as they are.
void fit_adam(Checkpoint& checkpoint, const AdamForm& form);

/// Gives Adam's steps the place and the type that torch has, and leaves the groups as they are.
void count_steps_as_torch(Checkpoint& checkpoint);

}  // namespace reshard
