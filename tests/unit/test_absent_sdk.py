"""What a test that needs AWS's libraries does where they are absent."""

import pytest

from tests.support import sdk


@pytest.mark.parametrize(
    ("switch", "outcome"),
    [("", pytest.skip.Exception), ("0", pytest.skip.Exception), ("1", pytest.fail.Exception)],
)
def test_it_skips_unless_the_sdk_is_required(monkeypatch, tmp_path, switch, outcome):
    monkeypatch.setattr(sdk, "FOLDER", tmp_path / "absent")
    monkeypatch.setattr(sdk, "IS_REAL", False)
    monkeypatch.delenv("TEST_PYTHON", raising=False)
    monkeypatch.setenv("TEST_REQUIRE_SDK", switch)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="neither") as raised:
        sdk.require()
    assert raised.type is outcome
