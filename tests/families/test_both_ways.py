"""Each family goes to Megatron, trains there, changes its ranks, and comes back."""

import pytest

from convert.folders import read_json
from families import models
from families.jobs import (
    FORMS,
    LOGITS,
    TRAIN,
    assert_close,
    assert_same_step,
    for_layout,
    import_model,
    run_job,
    sample_of,
)

CASES = [(name, to, "te") for name in models.MODELS for to in FORMS]
CASES += [(name, to, "local") for name in ("deepseek_v3", "glm4_moe", "gpt_oss") for to in FORMS]
ALWAYS = [
    ("deepseek_v3", "megatron-dist", "te"),
    ("qwen3_next", "megatron", "te"),
    ("gpt_oss", "megatron", "local"),
    ("nemotron_h_moe", "megatron-dist", "te"),
]


@pytest.mark.parametrize(("name", "to", "names"), sorted({*ALWAYS, *sample_of(CASES, 4)}))
def test_megatron_and_transformers_give_equal_logits(reshard, megatron, name, to, names):
    model = models.MODELS[name]
    first, second = model.layouts
    live = models.save(model, "base")
    flags = import_model(reshard, "base", "start", to, first, names)
    saves = [("save", "run" if target == to else "twin", form) for target, form in FORMS.items()]
    actions = [("load", "start"), LOGITS, TRAIN, TRAIN, *saves, LOGITS]
    loaded, trained, onward = run_job(megatron, flags, first, model.custom, *actions, TRAIN, LOGITS)
    assert_close(loaded, models.logits_of(live))
    assert (trained - loaded).abs().max() > 0.01
    # Megatron itself has named the optimizer's state in one of the two, and joined its pieces.
    assert reshard.json("diff", "run", "twin")["equal"]

    # What a job sets in code is not among its args.
    like = [] if model.is_recognised else ["--like", "base"]
    unrecorded = ["beta_fast", "softmax_scale", "swiglu", "activation_func", "scale_embeddings"]
    ignored = [f"--ignore-setting={one}" for one in unrecorded] if like and model.custom else []
    if not model.custom.get("gemma"):
        reshard("convert", "run", "export", "--to", "hf", *like, *ignored)
        assert read_json("export/config.json")["model_type"] == model.model_type
        assert_close(models.logits_of(models.load("export")), trained)

    reshard(
        "convert", "run", "moved", "--to", "megatron-dist", *second.reshard_options(), "--verify"
    )
    flags = for_layout(flags, second, "megatron-dist")
    (resumed,) = run_job(megatron, flags, second, model.custom, ("resume", "moved"), TRAIN, LOGITS)
    assert_same_step(resumed, onward, trained)
