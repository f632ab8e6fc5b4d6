"""transformers judges both directions, for a seeded sample of its types and for some hard ones."""

import os
import random
import shutil

import pytest
import torch.distributed.checkpoint as dcp

from architectures.tiny_models import blank_copy, save_run, tiny_model
from checks import assert_same_tensors, read_tensors
from convert.folders import TO_HF, read_json
from reshard.dcp import Reader
from transformers_table import builds

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

#: Each of these has something that few others have.
HARD = {
    "mixtral": {},  # Stacks in a module that is renamed.
    "deepseek_v3": {},  # Dense layers beside stacks.
    "llava": {},  # Three levels of renaming.
    "qwen2_5_vl": {},  # A name in files that is the start of a live one.
    "qwen3_vl": {"vision_config": {"depth": 2, "hidden_size": 32, "num_heads": 4}},  # linear_fc2.
    "gpt_neox": {},  # A renamed head.
    "dinov2": {"use_swiglu_ffn": True, "out_features": None, "out_indices": None},  # A variant.
    "nomic_bert": {},  # Fused attention.
    "olmo_hybrid": {},  # A fusion whose parts are not equal.
    "bart": {},  # Several ties.
    "t5": {},  # Ties that no setting undoes.
}
#: A config does not tell how these are cut, so only their export is possible.
EXPORT_ONLY = {"lara_mini"}
SAMPLE = 20


def is_sound(model):
    """Whether transformers itself gets back what it saves."""
    model.save_pretrained("base")
    loaded = type(model).from_pretrained("base").state_dict()
    return all(tensor.equal(loaded[name]) for name, tensor in model.state_dict().items())


def usable_model(model_type):
    try:
        model = tiny_model(model_type)
        return model if is_sound(model) else None
    except Exception:  # Many configs cannot be made small by one rule.
        return None


def check_both_ways(reshard, model):
    """`base` must hold what save_pretrained wrote."""
    live, files = model.state_dict(), read_tensors("base")
    save_run(live, "run", model.config)
    for out, options in {"plain": [], "like": ["--like", "base"]}.items():
        reshard("convert", "run", out, *TO_HF, *options, "--no-sync")
        assert_same_tensors(read_tensors(out), files)
        assert read_json(f"{out}/config.json") == read_json("base/config.json")
    reshard("diff", "run", "base")
    reshard("verify", "base", "--quick")

    if model.config.model_type in EXPORT_ONLY:
        reshard.refuses("convert", "base", "back", "--to", "dcp", saying=[type(model).__name__])
        return
    reshard("convert", "base", "back", "--to", "dcp", "--dp", 2, "--no-sync")
    for reader in dcp.FileSystemReader("back"), Reader("base"):
        tree = {"model": blank_copy(live)}
        dcp.load(tree, storage_reader=reader)
        assert_same_tensors(tree["model"], live)


@pytest.mark.parametrize("model_type", HARD)
def test_a_hard_type_goes_both_ways(reshard, model_type):
    model = tiny_model(model_type, **HARD[model_type])
    assert is_sound(model)
    check_both_ways(reshard, model)


def batches():
    """Each batch has some types, and the number of them that are to be checked."""
    types = builds.model_types()
    random.Random(0).shuffle(types)
    if os.environ.get("RESHARD_ARCHITECTURES") != "all":
        return [(types, SAMPLE)]
    return [(types[start::20], len(types)) for start in range(20)]


@pytest.mark.parametrize(
    ("types", "wanted"), batches(), ids=lambda one: "" if isinstance(one, int) else one[0]
)
def test_other_types_go_both_ways(reshard, types, wanted):
    checked = []
    for model_type in types:
        for folder in os.listdir():
            shutil.rmtree(folder)
        if model := len(checked) < wanted and usable_model(model_type):
            print("checking", model_type)
            check_both_ways(reshard, model)
            checked.append(model_type)
    assert len(checked) >= min(wanted, len(types) // 4)
