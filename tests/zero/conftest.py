import pytest

from recipes.zero.launcher import Launcher
from recipes.zero.runs import OPTIONS, run_of


@pytest.fixture(scope="session")
def ranks():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def resume(reshard, cases, ranks, tmp_path):
    def convert_and_check(name, *args, source=None, save_to=None, **changes):
        case = cases.folder / "deepspeed" / name
        source = source or case / cases.description(f"deepspeed/{name}")["path"]
        degrees = [
            word for key in OPTIONS if key in changes for word in (OPTIONS[key], changes[key])
        ]
        reshard("convert", source, "out", "--force", *degrees, *args)
        run = run_of(name).changed(**changes)
        ranks(
            "recipes.zero.resume_check:check",
            run.world,
            checkpoint=tmp_path / "out",
            case=case,
            run=run,
            with_optimizer="--no-optimizer" not in args,
            save_to=save_to and tmp_path / save_to,
        )

    return convert_and_check
