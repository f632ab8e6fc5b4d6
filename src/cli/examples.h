// The ends of the help texts. A test runs every example.
#pragma once

namespace reshard::cli {

inline constexpr const char* kExamples = R"(Examples:
  reshard inspect run/checkpoint-500
  reshard merge run/checkpoint-500 merged --dtype bf16
  reshard convert run/checkpoint-500 model --to hf --like base-model
  reshard verify run/checkpoint-500
  reshard diff run/checkpoint-500 model
  reshard merge-weights run/checkpoint-500/pytorch_model_fsdp_0 merged

`reshard COMMAND --help` lists a command's options. The exit status is 0; 1 if verify finds damage
or diff a difference; 2 for any error.)";

inline constexpr const char* kVerifyExamples = R"(Examples:
  reshard verify run/checkpoint-500
  reshard verify run --tag latest --quick

The exit status is 1 if anything is wrong.)";

inline constexpr const char* kDiffExamples = R"(Examples:
  reshard diff run/checkpoint-500 resumed/checkpoint-500
  reshard diff run/checkpoint-500 model --dtype bf16
  reshard diff run/checkpoint-500 model --rtol 0.01

The exit status is 1 if they differ.)";

inline constexpr const char* kMergeExamples = R"(Examples:
  reshard merge run/checkpoint-500 merged
  reshard merge run merged --tag latest --dtype bf16 --max-shard-size 2GB
  reshard merge run/checkpoint-500 adam.pt --part optimizer
  reshard merge last.ckpt encoder.safetensors --include 'encoder.*' --strip-prefix encoder.)";

inline constexpr const char* kConvertExamples = R"(Examples:
  reshard convert run/checkpoint-500 model --to hf --like base-model --dtype bf16
  reshard convert run/checkpoint-500 resumed/checkpoint-500 --dp 3
  reshard convert run/checkpoint-500 resumed --to deepspeed --zero-stage 3 --dp 8 --dtype bf16
  reshard convert base-model start --to dcp --dp 64
  reshard convert base-model start --to megatron --tp 2 --names te)";

inline constexpr const char* kInspectExamples = R"(Examples:
  reshard inspect run/checkpoint-500
  reshard inspect model.pt --tensors --json
  reshard inspect megatron-run --rules > rules.json)";

inline constexpr const char* kCompletionsExamples = R"(Example:
  reshard completions bash > ~/.local/share/bash-completion/completions/reshard)";

inline constexpr const char* kMergeWeightsExamples = R"(Example:
  reshard merge-weights run/checkpoint-500/pytorch_model_fsdp_0 run/checkpoint-500)";

}  // namespace reshard::cli
