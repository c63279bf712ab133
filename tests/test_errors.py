import pytest

from driftwise.errors import DriftwiseError, require


@pytest.mark.parametrize(("extra", "remedy"), [("hf", r"'transformers>=\d+'$"), ("unlisted", r"'\.\[unlisted\]'$")])
def test_a_missing_package_gets_a_command_that_installs_it(extra, remedy):
    with pytest.raises(DriftwiseError, match=f"'not_installed'.*pip install {remedy}"):
        require("not_installed", extra)
