// Prints docs/families.md. Its table comes from that of the families, and from what proves each.
#include <iostream>
#include <map>

#include "base/text.h"
#include "models/blocks/differences.h"
#include "models/families/families.h"

namespace reshard {
namespace {

constexpr std::string_view kIntroduction = R"(# Model families

<!-- `make families-page` writes this file from the table of families. -->

These models go between Hugging Face and Megatron, in `torch` and `torch_dist`, and change their
degrees with the optimizer. [Megatron](megatron.md#to-and-from-hugging-face) says how. Any other
model is refused, with the tensors or settings that are unknown.

| Proof | What was run |
|---|---|
| logits | Megatron loaded a tiny model with no tensor left out, and gave the logits of transformers. After it had trained, transformers gave its logits. |
| logits, own layers | The same, with modules of the tests for those that only Megatron-Bridge has. |
| text model | Its language model is that of a family with such a proof. The tower's names and cuts follow Megatron-Bridge's source, and no tower was run in Megatron. |
| from source | The names follow Megatron-Bridge's source, and tests check the way there and back. No logits were compared in Megatron. |

`make families` runs all of these on CPU ranks. Plain torch modules stand in for Transformer Engine's
and for Mamba's kernels, within Megatron's own specs. Nothing has run on a GPU.

A family that is marked † needs its `config.json`, beside the run or through `--like`. For the others
a run's own settings are enough, and the first row that fits them counts. Blocks in brackets are
optional.

| Model | `model_type` | Blocks beyond Llama's | Proof |
|---|---|---|---|
)";

constexpr std::string_view kLimits = R"(
## Where Megatron computes something else

These need `--ignore-setting` with the name that the error gives. The weights are then moved rightly,
but the two frameworks give different outputs.

| Model | Difference |
|---|---|
| ERNIE 4.5 MoE | Its router has a softmax and a bias. Megatron allows a bias only with a sigmoid. |
| DeepSeek-V2 with groups of experts | It scores a group by its best expert, and Megatron by its best few. V2-Lite has no groups. |
| A sigmoid router without `norm_topk_prob` | Megatron always normalizes. |
| Kimi K2 from Megatron's own script | The script has no flag for YaRN's `beta_fast`, so it runs with 32 and not with 1. |

## Not translated

Quantized weights, unless `--dtype` [dequantizes](arithmetic.md#dequantizing) them. DeepSeek-V4, Gemma 4,
DeciLM, Falcon-H1, MiMo-V2 and Step-3.5. An indexer that several layers share, as in GLM-5.2. Qwen, EXAONE
and Nemotron-H with more than one step of multi-token prediction.
)";

struct Row {
  std::string_view title;
  std::string_view proof;
};

const std::map<std::string_view, Row>& rows() {
  constexpr std::string_view kLogits = "logits";
  constexpr std::string_view kOwnLayers = "logits, own layers";
  constexpr std::string_view kText = "text model";
  constexpr std::string_view kSource = "from source";
  static const std::map<std::string_view, Row> all{
      {"llama", {"Llama", kLogits}},
      {"mistral", {"Mistral", kLogits}},
      {"mixtral", {"Mixtral", kLogits}},
      {"gpt2", {"GPT-2", kLogits}},
      {"gpt_oss", {"GPT-OSS", kLogits}},
      {"qwen2", {"Qwen2", kLogits}},
      {"qwen2_moe", {"Qwen2-MoE", kLogits}},
      {"qwen3", {"Qwen3", kLogits}},
      {"qwen3_moe", {"Qwen3-MoE", kLogits}},
      {"qwen3_next", {"Qwen3-Next", kLogits}},
      {"qwen3_5_text", {"Qwen3.5, text", kLogits}},
      {"qwen3_5_moe_text", {"Qwen3.5-MoE, text", kLogits}},
      {"qwen3_5", {"Qwen3.5", kText}},
      {"qwen3_5_moe", {"Qwen3.5-MoE", kText}},
      {"qwen2_5_vl", {"Qwen2.5-VL", kText}},
      {"qwen3_vl", {"Qwen3-VL", kText}},
      {"qwen3_vl_moe", {"Qwen3-VL-MoE", kText}},
      {"mimo", {"MiMo", kSource}},
      {"deepseek_v2", {"DeepSeek-V2", kLogits}},
      {"deepseek_v3", {"DeepSeek-V3, Moonlight", kLogits}},
      {"kimi_k2", {"Kimi K2", kLogits}},
      {"glm4_moe", {"GLM-4.5", kLogits}},
      {"glm4_moe_lite", {"GLM-4.7-Flash", kLogits}},
      {"glm_moe_dsa", {"GLM-5", kLogits}},
      {"minimax_m2", {"MiniMax-M2", kOwnLayers}},
      {"hy_v3", {"Hy-V3", kLogits}},
      {"bailing_moe", {"Ling 2.0", kSource}},
      {"bailing_moe_v2", {"Ling 2.0", kSource}},
      {"sarvam_moe", {"Sarvam", kSource}},
      {"sarvam_mla", {"Sarvam with MLA", kSource}},
      {"nemotron", {"Nemotron", kLogits}},
      {"nemotron_h", {"Nemotron-H", kLogits}},
      {"gemma", {"Gemma", kOwnLayers}},
      {"gemma2", {"Gemma 2", kOwnLayers}},
      {"gemma3_text", {"Gemma 3, text", kSource}},
      {"olmoe", {"OLMoE", kOwnLayers}},
      {"ernie4_5_moe", {"ERNIE 4.5 MoE", kSource}},
      {"exaone4", {"EXAONE 4", kOwnLayers}},
      {"exaone_moe", {"EXAONE MoE", kLogits}}};
  return all;
}

std::string blocks_of(const ModelFamily& family) {
  using enum Feature;
  const Features unlisted{kRotaryPositions, kRmsNorm,           kGatedMlp,  kGroupedQueries,
                          kOwnHeadSize,     kDenseLayers,       kQueryRank, kUnnormalizedRouting,
                          kExpertBias,      kInterleavedIndexer};
  std::vector<std::string> blocks;
  for (const FeatureInfo& info : distinguishing_features()) {
    const std::string text = replaced(info.description, " in 'mtp.*'", "");
    if (unlisted.has(info.feature)) continue;
    if (family.required.has(info.feature)) blocks.push_back(text);
    if (family.optional.has(info.feature)) blocks.push_back(formatted("({})", text));
  }
  if (family.required.has(kZeroCentredNorms)) blocks.emplace_back("zero-centred norms");
  if (family.keys.window) blocks.emplace_back("(a sliding window)");
  if (family.tower != Tower::kNone) blocks.emplace_back("a vision tower");
  return join(blocks, "; ");
}

}  // namespace
}  // namespace reshard

int main() {
  using namespace reshard;
  std::cout << kIntroduction;
  for (const ModelFamily& family : all_families()) {
    const auto& [title, proof] = rows().at(family.model_type);
    std::cout << formatted("| {} | `{}`{} | {} | {} |\n", title, family.model_type,
                           family.class_name.empty() ? " †" : "", blocks_of(family), proof);
  }
  std::cout << kLimits;
}
