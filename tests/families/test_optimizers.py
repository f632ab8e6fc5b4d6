"""A run goes on under another framework, or on other ranks. The judge is its next step."""

import functools
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from checks import assert_same_tensors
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
from recipes.megatron.layout import Layout
from recipes.zero.launcher import Launcher

# Megatron would also change the routers' biases, which is no optimizer's doing.
PLAIN_STEPS = "--weight-decay 0 --moe-router-bias-update-rate 0"
FAMILIES = ["qwen3", "deepseek_v3", "qwen3_next", "gpt_oss", "nemotron_h"]


def adam_for(live):
    return torch.optim.AdamW(live.parameters(), lr=0.01, eps=1e-4, weight_decay=0)


def take_step(live, optimizer, step):
    """The batches and the loss of recipes/megatron/harness.py."""
    generator = torch.Generator().manual_seed(step)
    optimizer.zero_grad()
    for _ in range(2):
        tokens, labels = torch.randint(live.config.vocab_size, (2, 2, 8), generator=generator)
        logits = live(tokens, use_cache=False).logits
        (torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / 2).backward()
    optimizer.step()


def save_run(live, optimizer, folder):
    weights, state = get_state_dict(live, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    live.config.save_pretrained(folder)


def unpadded(name):
    """Megatron's padding would take part in its loss."""
    model = models.MODELS[name]
    return models.Model(model.model_type, model.settings | {"vocab_size": 48}, model.layouts)


@pytest.mark.parametrize("name", sample_of(FAMILIES, 1))
def test_a_megatron_run_goes_on_under_torch(reshard, megatron, name):
    model = unpadded(name)
    layout = model.layouts[0]
    models.save(model, "base")
    flags = f"{import_model(reshard, 'base', 'start', 'megatron', layout)} {PLAIN_STEPS}"
    actions = [("load", "start"), TRAIN, TRAIN, ("save", "run", "torch"), LOGITS, TRAIN, LOGITS]
    before, onward = run_job(megatron, flags, layout, {}, *actions)

    live = models.build(model)
    optimizer = adam_for(live)
    save_run(live, optimizer, "job")
    reshard("convert", "run", "moved", "--to", "dcp", "--like", "job", "--verify")
    weights, state = get_state_dict(live, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id="moved")
    set_state_dict(live, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_close(models.logits_of(live), before)
    take_step(live, optimizer, 2)
    assert_same_step(models.logits_of(live), onward, before)


@pytest.mark.parametrize(
    ("name", "to", "optimizer_flags"),
    sample_of(
        [
            (name, to, flags)
            for name in FAMILIES
            for to, flags in zip(FORMS, ["", "--use-distributed-optimizer"], strict=True)
        ],
        2,
    ),
)
def test_a_torch_run_goes_on_under_megatron(reshard, megatron, name, to, optimizer_flags):
    model = unpadded(name)
    layout = model.layouts[0]
    live = models.save(model, "base")
    optimizer = adam_for(live)
    for step in range(2):
        take_step(live, optimizer, step)
    save_run(live, optimizer, "run")
    before = models.logits_of(live)
    take_step(live, optimizer, 2)

    flags = f"{import_model(reshard, 'base', 'start', to, layout)} {PLAIN_STEPS} {optimizer_flags}"
    run_job(megatron, flags, layout, {}, TRAIN, ("save", "job", FORMS[to]))
    reshard.refuses("convert", "run", "moved", "--to", to, saying=["--like", "--no-optimizer"])
    reshard("convert", "run", "moved", "--to", to, "--like", "job", "--verify")
    loaded, onward = run_job(
        megatron, flags, layout, {}, ("resume", "moved"), LOGITS, TRAIN, LOGITS
    )
    assert_close(loaded, before)
    assert_same_step(onward, models.logits_of(live), before)


@pytest.mark.parametrize(("name", "stage"), sample_of([("qwen2_moe", 2), ("qwen3", 3)], 1))
def test_runs_go_on_between_zero_and_megatron(reshard, megatron, tmp_path, name, stage):
    model = unpadded(name)
    layout = model.layouts[0]
    models.save(model, "base")
    flags = f"{import_model(reshard, 'base', 'start', 'megatron', layout)} {PLAIN_STEPS}"
    actions = [("load", "start"), TRAIN, TRAIN, ("save", "run", "torch"), LOGITS, TRAIN, LOGITS]
    before, onward = run_job(megatron, flags, layout, {}, *actions)
    with Launcher() as ranks:
        job = functools.partial(
            ranks, "families.zero_job:run", 2, base=tmp_path / "base", stage=stage
        )
        job(folder=tmp_path / "zero", steps=3)
        reshard("convert", "run", "for-zero", "--to", "deepspeed", "--like", "zero", "--dp", 2)
        job(folder=tmp_path / "resumed", load=tmp_path / "for-zero")
    assert_same_step(torch.load("resumed/logits.pt")[1], onward, before)

    back = ["convert", "zero", "moved", "--to", "megatron", "--like", "run", "--verify"]
    reshard.refuses(*back, saying=["config.json", "beside the weights"])
    shutil.copy("base/config.json", "zero")
    reshard(*back)
    (resumed,) = run_job(megatron, flags, layout, {}, ("resume", "moved"), TRAIN, LOGITS)
    before, onward = torch.load("zero/logits.pt")
    assert_same_step(resumed, onward, before)


def test_a_job_in_mixed_precision_gets_master_weights_and_keeps_its_schedule(reshard, megatron):
    live = models.save(unpadded("qwen3"), "base")
    layout = Layout(tp=2)
    flags = import_model(reshard, "base", "start", "megatron-dist", layout)
    flags += " --bf16 --use-distributed-optimizer --lr 0.003 --weight-decay 0"
    run_job(megatron, flags, layout, {}, TRAIN, ("save", "job", "torch_dist"))
    optimizer = adam_for(live)
    for step in range(3):
        take_step(live, optimizer, step)
    save_run(live, optimizer, "run")
    reshard("convert", "run", "moved", "--to", "megatron-dist", "--like", "job", "--verify")
    assert torch.load("moved/iter_0000003/train_state.pt")["consumed_train_samples"] == 12
    run_job(megatron, flags, layout, {}, ("resume", "moved"), ("save", "again", "torch_dist"))
    reshard("convert", "again", "back", "--to", "dcp", "--like", "run")
    assert_same_tensors(reshard.merged("back"), live.state_dict())

    apart = [parameter for name, parameter in live.named_parameters() if "k_proj" in name]
    others = [parameter for name, parameter in live.named_parameters() if "k_proj" not in name]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": apart, "lr": 0.1}])
    take_step(live, optimizer, 0)
    save_run(live, optimizer, "split")
    command = ["convert", "split", "out", "--to", "megatron-dist", "--like", "job"]
    reshard.refuses(*command, saying=["k_proj", "another group"])


LAYOUT = "--pipeline-model-parallel-layout 'Et|t*3,m,L'"
BUFFERED = [
    ("deepseek_v3", "te", Layout(tp=2, pp=2, ep=2, etp=1), "--mtp-num-layers 1"),
    ("glm4_moe", "local", Layout(pp=2), f"--mtp-num-layers 1 {LAYOUT}"),
    ("qwen3_next", "te", Layout(tp=2, ep=2, etp=1), ""),
    ("gpt_oss", "local", Layout(tp=2, ep=2, etp=1), ""),
    ("nemotron_h_moe", "te", Layout(tp=2, pp=2), ""),
    ("glm_moe_dsa", "te", Layout(ep=2), "--dsa-indexer-loss-coeff 0.1"),
]


@pytest.mark.parametrize(("name", "names", "layout", "more"), sample_of(BUFFERED, 2))
def test_state_without_names_finds_its_weights(reshard, megatron, name, names, layout, more):
    model = models.MODELS[name]
    models.save(model, "base")
    flags = import_model(reshard, "base", "start", "megatron-dist", layout, names)
    flags += f" {more} --bf16 --use-distributed-optimizer"
    saves = [("save", "flat", "torch_dist"), ("save", "ranks", "torch")]
    run_job(megatron, flags, layout, model.custom, TRAIN, *saves)
    named = f"{flags} --dist-ckpt-optim-fully-reshardable"
    run_job(megatron, named, layout, model.custom, TRAIN, ("save", "named", "torch_dist"))
    for run in ("flat", "ranks"):
        report = reshard.json("diff", run, "named")
        assert report["equal"] and report["parts"] == ["model", "master", "optimizer"]


WITH_MTP = [("deepseek_v3", "te"), ("glm4_moe", "local"), ("qwen3_next", "te")]


@pytest.mark.parametrize(("name", "names"), sample_of([*WITH_MTP, ("nemotron_h_moe", "te")], 1))
def test_multi_token_prediction_comes_back_and_trains_on(reshard, megatron, name, names):
    """Only the next step shows these layers, through the gradients that they give the others."""
    model = models.MODELS[name]
    first, second = model.layouts
    models.save(model, "base")
    flags = import_model(reshard, "base", "start", "megatron", first, names)
    flags = flags.replace("ME*E", "ME*E/*E") + " --mtp-num-layers 1"
    actions = [TRAIN, TRAIN, ("save", "run", "torch"), LOGITS, TRAIN, LOGITS]
    before, onward = run_job(megatron, flags, first, {}, *actions)

    reshard("convert", "run", "export", "--to", "hf", "--verify")
    assert_close(models.logits_of(models.load("export")), before)
    for to in FORMS:
        again = import_model(reshard, "export", to, to, second, names)
        assert "--mtp-num-layers 1" in again
        assert_close(*run_job(megatron, again, second, {}, ("load", to), LOGITS), before)

    reshard("convert", "run", "moved", "--to", "megatron-dist", *second.reshard_options())
    flags = for_layout(flags, second, "megatron-dist")
    (resumed,) = run_job(megatron, flags, second, {}, ("resume", "moved"), TRAIN, LOGITS)
    assert_same_step(resumed, onward, before)


def test_a_tied_model_with_multi_token_prediction_has_a_head_that_it_never_uses(reshard, megatron):
    """Megatron cannot save such a model on several stages as torch_dist."""
    layout = Layout(pp=2)
    models.save(models.MODELS["qwen3_5_text"], "base")
    flags = f"{import_model(reshard, 'base', 'start', 'megatron', layout)} --mtp-num-layers 1"
    (trained,) = run_job(megatron, flags, layout, {}, TRAIN, ("save", "run", "torch"), LOGITS)
    reshard("convert", "run", "export", "--to", "hf")
    assert_close(models.logits_of(models.load("export")), trained)
    flags = import_model(reshard, "export", "again", "megatron", layout)
    assert_close(*run_job(megatron, flags, layout, {}, ("load", "again"), LOGITS), trained)
