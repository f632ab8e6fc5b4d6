"""The replacements for ModelScope's megatron_utils."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from checks import REPOSITORY, TIMEOUT_S, names_in, read_file, snapshot
from model_parallel.tensor_ranks import (
    GLM_CUTS,
    UPSTREAM,
    assert_ranks,
    cut,
    glm_weights,
    random_weights,
    rank_files,
    rank_name,
    save_ranks,
    saved_ranks,
    upstream_ranks,
    write_json,
)
from reshard import (
    AmbiguousError,
    DamagedError,
    ExistsError,
    NotFoundError,
    UsageError,
)
from reshard.compat import modelscope

GPT3 = "ms_gpt3_tp4_module_fp16"
UNKNOWN = {"up[0].weight": (12, 4), "down.weight": (4, 12), "down.bias": (4,), "cube": (2, 3, 6)}
UNKNOWN_CUTS = {"up[0].weight": (0, [1, 1]), "down.weight": (1, [1]), "cube": (2, [1])}

# A rank that has only shapes. It waits for its input to end, so that all start together.
RANK_PROGRAM = """
import json, sys
from types import SimpleNamespace
from reshard.compat.modelscope import convert_megatron_checkpoint

shapes = [(name, SimpleNamespace(shape=shape)) for name, shape in json.loads(sys.argv[1]).items()]
model = SimpleNamespace(named_parameters=lambda **_: shapes, named_buffers=lambda **_: [])
print(flush=True)
sys.stdin.read()
convert_megatron_checkpoint(model, *sys.argv[2:])
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_like(state, buffers=(), tied=None, cuts=None):
    """A module with these names and shapes.

    `tied` maps a second name to the first. The parameters in `cuts` are marked as Megatron's are.
    """
    model = torch.nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        empty = torch.empty(tensor.shape, device="meta")
        if name in buffers:
            owner.register_buffer(leaf, empty)
        elif name in (tied or {}):
            owner.register_parameter(leaf, model.get_parameter(tied[name]))
        else:
            owner.register_parameter(leaf, torch.nn.Parameter(empty))
    for name, (axis, sections) in (cuts or {}).items():
        vars(model.get_parameter(name)).update(partition_dim=axis, partition_stride=len(sections))
    return model


@pytest.fixture
def convert(monkeypatch):
    """Runs the ranks one after the other."""

    def run(model, source, world_size, out="out", ranks=None):
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        for rank in ranks or range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            modelscope.convert_megatron_checkpoint(model, source, out)

    return run


def convert_at_once(state, source, world_size, out):
    shapes = json.dumps({name: tensor.shape for name, tensor in state.items()})
    environment = {"PYTHONPATH": str(REPOSITORY / "python"), "WORLD_SIZE": str(world_size)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_PROGRAM, shapes, source, out],
            env=os.environ | environment | {"RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank in range(world_size)
    ]
    for rank in ranks:
        with rank.stdout:
            rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    assert [rank.wait(TIMEOUT_S) for rank in ranks] == [0] * world_size


@pytest.mark.parametrize(("case", "ranks"), UPSTREAM)
def test_gpt3_gives_the_files_that_modelscope_does(convert, cases, case, ranks):
    want = upstream_ranks(cases, case, ranks)
    convert(model_like(want[0]), cases.input(f"megatron/{case}"), ranks)
    assert names_in("out") == [rank_name(rank) for rank in range(ranks)]
    assert list(read_file(f"out/{rank_name(0)}")) == list(want[0])
    assert_ranks("out", want)


def test_processes_split_at_once_without_torch(cases):
    want = upstream_ranks(cases, "ms_gpt3_tp2", 4)
    convert_at_once(want[0], cases.input("megatron/ms_gpt3_tp2"), 4, "new/out")
    assert len(names_in("new/out")) == 4
    assert_ranks("new/out", want)


def test_processes_copy_equal_degrees_without_a_race(cases):
    source = cases.copy(f"megatron/{GPT3}", "in")
    (source / "model" / "vocab.txt").write_text("kept")
    want = snapshot(source / "model")
    (source / "model" / "notes.txt").write_text("left behind")
    convert_at_once(saved_ranks(source)[0], source, 4, "new/out")
    assert snapshot("new/out") == want


def test_a_rank_writes_only_its_own_file_and_may_do_so_again(convert):
    weights = glm_weights()
    want = cut(weights, GLM_CUTS, 2)
    save_ranks("in", [weights])
    convert(model_like(want[0]), b"in", 2, out=b"out", ranks=[1])
    assert names_in("out") == [rank_name(1)]
    convert(model_like(want[0]), Path("in"), 2)
    assert_ranks("out", want)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 6), (6, 2), (2, 1), (2, 3)])
def test_an_unknown_model_is_cut_as_its_live_parameters_say(convert, before, after):
    weights = random_weights(UNKNOWN)
    save_ranks("in", cut(weights, UNKNOWN_CUTS, before))
    want = cut(weights, UNKNOWN_CUTS, after)
    with pytest.raises(AmbiguousError, match=r"partition_dim(?s:.*)down\.weight"):
        convert(model_like(want[0]), "in", after)
    convert(model_like(want[0], cuts=UNKNOWN_CUTS), "in", after)
    assert_ranks("out", want)


@pytest.mark.filterwarnings("error")
def test_a_known_rule_beats_the_shapes(convert, cases):
    case = "megatron/ms_glm_tp2_strided"
    whole, shares = cases.expected(case), saved_ranks(cases.input(case))
    convert(model_like(whole), cases.input(case), 1, out="merged")
    assert_ranks("merged", [whole])
    convert(model_like(shares[0]), "merged", 2)
    assert_ranks("out", shares)


def test_buffers_are_kept_and_need_not_be_in_the_files(convert, cases):
    case = "megatron/ms_glm_tp2_relative"
    whole = cases.expected(case)
    buffers = ["transformer.position_embeddings.inv_freq", "mask"]
    assert buffers[0] in whole
    convert(model_like(whole | {"mask": torch.ones(3)}, buffers), cases.input(case), 1)
    assert_ranks("out", [whole])


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_tied_name_stays_tied_and_need_not_be_in_the_files(convert, is_saved):
    weights = random_weights({"embed.weight": (6, 4), "counts": (6,)})
    both = weights | {"head.weight": weights["embed.weight"]}
    cuts = dict.fromkeys(["embed.weight", "head.weight"], (0, [1]))
    model = model_like(cut(both, cuts, 2)[0], ["counts"], {"head.weight": "embed.weight"}, cuts)
    saved = both if is_saved else weights
    convert(model, save_ranks("in", [saved]), 2)
    assert_ranks("out", cut(saved, cuts, 2))
    assert len({tensor.data_ptr() for tensor in saved_ranks("out")[1].values()}) == 2


def test_a_trainers_state_is_no_obstacle(convert):
    weights = glm_weights()
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    save_ranks("in", cut(weights, GLM_CUTS, 2), optimizer=optimizer, args=SimpleNamespace())
    Path("in/README.md").write_text("stray")
    convert(model_like(weights), "in", 1)
    assert_ranks("out", [weights])


@pytest.mark.parametrize("world_size", [1, 2])
def test_missing_last_ranks_of_a_known_model_are_named(convert, cases, world_size):
    model = model_like(upstream_ranks(cases, GPT3, 2)[0])
    with pytest.raises(NotFoundError, match=rank_name(2)):
        convert(model, cases.input("megatron/bad_ms_missing_last_ranks"), world_size)
    assert names_in(".") == []


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_missing_last_ranks_of_an_unknown_model_show_in_the_shapes(convert, world_size):
    weights = random_weights(UNKNOWN)
    save_ranks("in", cut(weights, UNKNOWN_CUTS, 6)[:3])
    with pytest.raises(UsageError, match=r"down\.weight|cube|up\[0\]"):
        share = cut(weights, UNKNOWN_CUTS, world_size)[0]
        convert(model_like(share, cuts=UNKNOWN_CUTS), "in", world_size)
    assert names_in(".") == ["in"]


def test_a_parameter_that_the_files_lack_is_named(convert):
    weights = glm_weights()
    with pytest.raises(UsageError, match="'extra' is missing"):
        convert(model_like(weights | {"extra": torch.ones(2)}), save_ranks("in", [weights]), 1)


def test_replicas_that_differ_are_refused(convert, cases):
    model = model_like(cases.expected("megatron/ms_gpt3_tp2"))
    with pytest.raises(AmbiguousError, match="position_embeddings"):
        convert(model, cases.input("megatron/bad_ms_replicas_differ"), 1)


@pytest.mark.parametrize(("world_size", "tp"), [(1, 1), (4, 1), (2, 2), (4, 2)])
def test_the_shapes_of_a_gpt_moe_tell_its_tensor_ranks(convert, cases, reshard, world_size, tp):
    source = cases.input("modern/ms_gpt_moe")
    reshard("convert", source, "want", "--tp", tp)
    files = [Path("want/model/mp_rank_00/model_rng.pt"), *Path("want").glob("*/*t_0_mp_rank_00*")]
    dense, expert = (torch.load(file) for file in files)
    convert(model_like(next(iter(dense.values())) | expert), source, world_size)
    assert names_in("out") == names_in("want/model")
    assert reshard.json("diff", "out", source)["equal"]


@pytest.mark.parametrize("rank", [0, 1])
def test_no_rank_writes_into_the_checkpoint(convert, rank):
    weights = glm_weights()
    save_ranks("in", [weights])
    with pytest.raises(ExistsError, match="never changed"):
        convert(model_like(cut(weights, GLM_CUTS, 2)[0]), "in", 2, out="in", ranks=[rank])
    assert len(rank_files("in")) == 1


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is 2"),
    ],
)
def test_a_wrong_environment_is_named(monkeypatch, environment, words):
    for name in ["WORLD_SIZE", "RANK"]:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words):
        modelscope.convert_megatron_checkpoint(torch.nn.Module(), "in", "out")


@pytest.fixture
def started(monkeypatch):
    """The configurations that a stand-in for megatron_util was given."""
    importlib.reload(modelscope)
    given = []
    stand_in = SimpleNamespace(initialize_megatron=given.append)
    monkeypatch.setitem(sys.modules, "megatron_util", stand_in)
    return given


PLUG = {"version": "v1", "world_size": 8, "tensor_model_parallel_size": 8, "seed": 1234}
MGLM = {"type": "mglm-text-summarization"}


@pytest.mark.parametrize(
    ("configuration", "want"),
    [
        ({"megatron": {"world_size": 2}, "model": {"type": "plug"}}, {"world_size": 2}),
        ({"megatron": {}, "model": {"type": "plug"}}, {}),
        ({"model": {"type": "plug"}, "pipeline": MGLM}, PLUG),
        ({"model": {"type": "gpt-moe"}}, {"version": "moe", "world_size": 8}),
        ({"model": {}, "pipeline": MGLM}, {"version": "v1", "seed": 1234}),
        ({"model": {"type": "gpt3"}, "pipeline": MGLM}, {}),
    ],
)
def test_the_configuration_comes_from_the_section_or_else_the_type(started, configuration, want):
    Path("configuration.json").write_text(json.dumps(configuration), encoding="utf-8-sig")
    assert not modelscope.is_megatron_initialized()
    modelscope.init_megatron_util(model_dir=".")
    assert started == [want]
    assert modelscope.is_megatron_initialized()


def test_keywords_override_but_change_neither_the_callers_dict_nor_the_defaults(started):
    own = {"world_size": 2, "seed": 1}
    modelscope.init_megatron_util(own, "not read", seed=5, rank=1)
    assert own == {"world_size": 2, "seed": 1}
    write_json("configuration.json", {"model": {"type": "plug"}})
    modelscope.init_megatron_util(model_dir=".", world_size=1)
    modelscope.init_megatron_util(model_dir="configuration.json")
    assert started == [{"world_size": 2, "seed": 5, "rank": 1}, PLUG | {"world_size": 1}, PLUG]


def test_a_missing_or_broken_configuration_is_named(started):
    with pytest.raises(UsageError, match="megatron_cfg or model_dir"):
        modelscope.init_megatron_util()
    with pytest.raises(NotFoundError, match=r"configuration\.json"):
        modelscope.init_megatron_util(model_dir=".")
    for text in ["{", "[]", '{"megatron": 2}']:
        Path("configuration.json").write_text(text)
        with pytest.raises(DamagedError, match=r"configuration\.json"):
            modelscope.init_megatron_util(model_dir=".")
    assert started == []


def test_without_megatron_util_the_error_says_so(started, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron_util", None)
    with pytest.raises(ImportError, match="megatron_util, which is not installed"):
        modelscope.init_megatron_util({})
    assert not modelscope.is_megatron_initialized()


def test_a_failure_inside_megatron_util_is_not_disguised(started, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "megatron_util")
    Path("megatron_util.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="its_missing_dependency"):
        modelscope.init_megatron_util({})
