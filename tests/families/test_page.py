"""docs/families.md says what the table of families has, and what the tests prove."""

import re
import subprocess

from checks import REPOSITORY
from families.models import MODELS

PAGE = (REPOSITORY / "docs/families.md").read_text()


def test_the_page_is_current(executable):
    made = subprocess.check_output([executable.with_name("families_page")], text=True)
    assert made == PAGE, "run `make families-page`"


def test_each_family_that_claims_equal_logits_is_judged():
    claimed = set(re.findall(r"`(\w+)`.*\| logits[^|]*\|$", PAGE, re.MULTILINE))
    # The tests in model_parallel judge GPT-2.
    assert claimed == {model.model_type for model in MODELS.values()} | {"gpt2"}
