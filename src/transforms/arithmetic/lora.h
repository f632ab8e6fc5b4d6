// Adds what LoRA has learned for one module to that module's weight.
#pragma once

#include "core/tensor.h"

namespace reshard {

/// The tensors that peft keeps for one adapted module.
struct LoraFactors {
  std::optional<Tensor> a;
  std::optional<Tensor> b;
  /// DoRA's length for each output.
  std::optional<Tensor> magnitude;
  /// The bias of B, with `lora_bias`.
  std::optional<Tensor> bias;
  bool is_of_embedding = false;
};

/// Whether a weight has its outputs first, as a linear layer does, or its inputs first.
enum class Orientation : uint8_t { kOutputsFirst, kInputsFirst };

/// The orientations in which the factors fit a weight of this shape: none, one or both.
/// `is_stack` says that the first axis counts experts.
std::vector<Orientation> orientations_for(const LoraFactors& factors, const Dims& shape,
                                          bool is_stack);

/// The weight with the factors merged in, in float32. They must fit it in this orientation.
Tensor with_lora(const Tensor& weight, const LoraFactors& factors, Orientation orientation,
                 double scale);
/// The same for a stack of experts, whose factors peft keeps side by side in one pair.
Tensor stack_with_lora(const Tensor& stack, const LoraFactors& factors, Orientation orientation,
                       double scale);

/// An embedding in float32, in which row `i` of `rows` has replaced the row of `tokens[i]`.
Tensor with_tokens(const Tensor& embedding, const Dims& tokens, const Tensor& rows);

}  // namespace reshard
